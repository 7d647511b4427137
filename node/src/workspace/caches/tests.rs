//! Recycled copies and incremental saves against plain copies, over generated jobs.

use super::{CopyPlace, Recording, fill, record};
use crate::base::overlay;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use std::path::{Path, PathBuf};

const PATH: &str = r"tree/c(/(a|b|\.d)){1,3}";
const CHANGES: &[&str] = &[
    "mkdir -p $(dirname $P); echo $Q >> $P",
    "mkdir -p $(dirname $P); echo $Q > $P; touch -d 1985-10-26 $P",
    "rm -rf $P; mkdir -p $P; echo $Q > $P/a",
    "rm -rf $P",
    "chmod g+w $P",
    "ln $P $Q",
    "ln $P tree/outside",
    "ln -s nowhere $P",
    "mv $P $Q",
    "mv $P away && mv $Q $P && mv away $Q",
    "mv $P away && ln -s $PWD/away $P",
    "test -f $P && cp -p $P dated && tr a-z A-Z < dated > $P && touch -r dated $P",
    "cat $P $P/*",
    "mv tree/c tree/e && mv tree/e tree/c",
];

fn shell(folder: &Path, script: &str) -> String {
    let output = std::process::Command::new("sh").args(["-c", script]).current_dir(folder).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// All that a job can see of the cached folder, but for inode numbers and the links of folders. The names of one file
/// are listed together.
fn survey(job: &Path) -> String {
    shell(
        job,
        r"find tree/c -printf '%p %y %m %T@ %l\n' | sort; find tree/c -type f | sort | xargs -r cksum
        find tree/c -type f -printf '%p %i\n' | sort | awk '{ first[$2] = first[$2] ? first[$2] : $1; print $1, first[$2] }'",
    )
}

fn script() -> impl Strategy<Value = String> {
    let line = (prop::sample::select(CHANGES), PATH, PATH)
        .prop_map(|(change, one, other)| format!("P={one} Q={other}; {change}\n"));
    prop::collection::vec(line, 1..12).prop_map(|lines| lines.concat())
}

struct Store(tempfile::TempDir);

impl Store {
    fn new_folder(&self) -> PathBuf {
        tempfile::tempdir_in(self.0.path()).unwrap().keep()
    }

    fn copy(&self, cache: &Path, used: Option<&CopyPlace>) -> CopyPlace {
        let folder = self.new_folder();
        let new = CopyPlace { job: folder.join("job"), marks: folder.join("marks") };
        fill(cache, None, &new, used).unwrap();
        new
    }

    /// Returns the earlier cache if nothing has changed.
    fn save(&self, job: &Path, earlier: Option<&Path>, marks: Option<&Path>) -> PathBuf {
        let (earlier, marks) = (earlier.map(Path::to_owned), marks.map(Path::to_owned));
        let recording = Recording { earlier, marks, to: self.new_folder(), most_bytes: u64::MAX };
        if recording.run(job, &["tree/c".into()], |_| Ok(())).unwrap().is_same {
            return recording.earlier.unwrap();
        }
        record::complete(&recording.to, recording.earlier.as_deref()).unwrap();
        recording.to
    }
}

#[test]
fn a_recycled_copy_and_an_incremental_save_equal_a_plain_copy() {
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    for _ in 0..40 {
        let (first, setup, hostile) = (script(), script(), script()).new_tree(&mut runner).unwrap().current();
        let (store, case) = (Store(tempfile::tempdir().unwrap()), format!("{first}--\n{setup}--\n{hostile}"));
        let origin = store.new_folder();
        shell(
            &origin,
            &format!(
                "mkdir -p tree/c/a/a tree/c/b/a; echo one > tree/c/a/a/a; echo two > tree/c/b/a/a\n{first}"
            ),
        );
        let cache = store.save(&origin, None, None);
        let (prepared, used) = (store.copy(&cache, None), store.copy(&cache, None));
        assert_eq!(survey(&prepared.job), survey(&origin), "{case}");
        assert_eq!(store.save(&prepared.job, Some(&cache), Some(&prepared.marks)), cache, "{case}");

        shell(&prepared.job, &setup);
        shell(&used.job, &hostile);
        let next = store.save(&prepared.job, Some(&cache), Some(&prepared.marks));
        let recycled = store.copy(&next, Some(&used));
        assert_eq!(
            shell(&recycled.job, r"find tree/c -type f -printf '%A@ %T@\n' | awk '$1 != $2'"),
            "",
            "{case}"
        );
        assert_eq!(survey(&recycled.job), survey(&prepared.job), "{case}");

        let sandbox = store.new_folder();
        std::fs::create_dir(sandbox.join("job")).unwrap();
        if overlay::mount(&sandbox, &super::files_of(&cache)).is_ok() {
            let job = sandbox.join("job");
            shell(&job, &setup);
            let (seen, next) = (survey(&job), store.save(&job, Some(&cache), None));
            overlay::unmount(&sandbox);
            assert_eq!(survey(&store.copy(&next, None).job), seen, "{case}");
        }
        assert_eq!(survey(&store.copy(&cache, None).job), survey(&origin), "{case}");
    }
}

#[test]
fn what_no_job_has_touched_moves_over_and_a_file_with_other_content_does_not_whatever_its_times_say() {
    let store = Store(tempfile::tempdir().unwrap());
    let origin = store.new_folder();
    shell(&origin, "mkdir -p tree/c/d; echo one > tree/c/d/kept; echo two > tree/c/other");
    let cache = store.save(&origin, None, None);
    let used = store.copy(&cache, None);
    let inode = shell(&used.job, "stat -c %i tree/c/d/kept");
    // To the comparison this is the same as a change to the copy that left no trace.
    shell(&super::files_of(&cache), "echo TWO > tree/c/other");
    let recycled = store.copy(&cache, Some(&used));
    assert_eq!(shell(&recycled.job, "stat -c %i tree/c/d/kept; cat tree/c/other"), format!("{inode}TWO\n"));
}
