//! Each runs on a folder, and on the S3 server of `tests/servers`.

use super::*;
use crate::test_servers;

fn both() -> (tempfile::TempDir, Vec<Blobs>) {
    let folder = tempfile::tempdir().unwrap();
    let in_folder = Blobs::open(&folder.path().join("blobs"), None).unwrap();
    let in_bucket = test_servers::s3().map(|(url, builder)| Blobs {
        bucket: Some(Bucket::at(&url, builder).unwrap()),
        ..Blobs::open(&folder.path().join("unused"), None).unwrap()
    });
    (folder, [in_folder].into_iter().chain(in_bucket).collect())
}

#[tokio::test]
async fn a_blob_of_any_size_comes_back_whole_until_it_is_removed() {
    let (_folder, stores) = both();
    // The last takes three parts of an upload.
    for (blobs, size) in stores.iter().flat_map(|blobs| [0, 5, 17 << 20].map(|size| (blobs, size))) {
        let content: Vec<u8> = (0..251).collect::<Vec<u8>>().repeat(size / 251 + 1)[..size].to_vec();
        let keys = [Key::new_conversation(), Key::pack(&PackId::random())];
        let file = tempfile::NamedTempFile::new_in(blobs.incoming()).unwrap().into_temp_path();
        std::fs::write(&file, &content).unwrap();
        blobs.put(&keys[0], content.clone()).await.unwrap();
        blobs.put_file(&keys[1], file).await.unwrap();
        for key in &keys {
            assert_eq!(blobs.size(key).await.unwrap(), size as u64);
            assert!(blobs.read(key).await.unwrap() == content);
            assert!(std::fs::read(blobs.local_file(key).await.unwrap()).unwrap() == content);
        }
        assert_eq!(std::fs::read_dir(blobs.incoming()).unwrap().count(), 0);

        for _twice in 0..2 {
            assert!(blobs.remove_unless_pinned(&keys).await.unwrap());
        }
        assert_eq!(blobs.size(&keys[1]).await.unwrap(), 0);
        assert!(blobs.read(&keys[0]).await.is_err());
    }
}

#[tokio::test]
async fn a_place_belongs_to_one_hub_and_a_hub_with_work_takes_no_empty_one() {
    let (_folder, stores) = both();
    for blobs in stores {
        let refusal =
            async |authority, has_work| blobs.claim(authority, has_work).await.unwrap_err().to_string();
        assert!(refusal("ours", true).await.contains("lacks this hub's blobs"));
        blobs.claim("ours", false).await.unwrap();
        blobs.claim("ours", true).await.unwrap();
        assert!(refusal("theirs", false).await.contains("another hub's blobs"));
    }
}

#[tokio::test]
async fn a_folder_goes_with_its_last_blob_and_comes_back_with_the_next() {
    let top = tempfile::tempdir().unwrap();
    let (blobs, job) = (Blobs::open(top.path(), None).unwrap(), random_id().parse().unwrap());
    let keys = [(); 3].map(|()| Key::new_log_chunk(&job));
    let folder = blobs.folder.path_of(&keys[0]).parent().unwrap().to_owned();
    for key in &keys[..2] {
        blobs.put(key, "text").await.unwrap();
    }
    for (removed, is_left) in [(0, true), (1, false)] {
        assert!(blobs.remove_unless_pinned(&keys[removed..=removed]).await.unwrap());
        assert_eq!(folder.exists(), is_left);
    }
    blobs.put(&keys[2], "text").await.unwrap();
    assert_eq!(blobs.read(&keys[2]).await.unwrap(), b"text");
}
