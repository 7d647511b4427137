//! A recycled tree against a fresh one, over generated commits and jobs.

use super::*;
use std::os::fd::AsRawFd;

/// Everything but inode numbers and times.
const SURVEY: &str = "find . -printf '%p %y %m %n %l\\n' | sort
    find . -type f ! -path ./.git/index | sort | xargs -r sha256sum; git status --porcelain --ignored";
const PATH: &str = r"(a|b|\.c)(/(a|b|\.c)){0,2}";

impl Bench {
    /// A tree at `commit`, by way of a spare that is made from `used`.
    fn recycled(&self, used: &Worktree, commit: &CommitId) -> Worktree {
        let [spare, next] = [(); 2].map(|()| self.empty(&muster_common::base::ids::random_id()));
        recycle::recycle_from(&spare, used).unwrap();
        fs::rename(&spare.tree, &next.tree).unwrap();
        fs::rename(spare.git_folder.join("index"), next.git_folder.join("index")).unwrap();
        let next = at(next, commit);
        checkout::run(&next, &next, commit, Some(&self.source.commit)).unwrap();
        next
    }
}

fn at(worktree: Worktree, commit: &CommitId) -> Worktree {
    let source = Source { commit: commit.clone(), ..worktree.source.clone() };
    Worktree { source, base: commit.clone(), ..worktree }
}

/// Shell lines, each of which may fail.
fn script(changes: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    let line = (prop::sample::select(changes), PATH, PATH)
        .prop_map(|(change, one, other)| format!("(P={one} Q={other}; {change}) 2>/dev/null || true\n"));
    prop::collection::vec(line, 1..most).prop_map(|lines| lines.concat() + "true")
}

const COMMITS: &[&str] = &[
    "mkdir -p $(dirname $P); echo $Q >> $P",
    "mkdir -p $(dirname $P); echo $Q >> $P",
    "rm -rf $P; mkdir -p $P; echo $Q > $P/a",
    "rm -rf $P; echo $Q > $P",
    "rm -rf $P",
    "test -f $P && chmod +x $P",
    "rm -rf $P; ln -s nowhere $P",
    "test -d $P && echo '* text eol=crlf' > $P/.gitattributes",
    "test $P = a && echo '* text eol=crlf' > .gitattributes",
];

const JOBS: &[&str] = &[
    "mkdir -p $P/build; echo x > $P/build/ignored",
    "test -f $P && cp -p $P ../dated && tr a-z A-Z < ../dated > $P && touch -r ../dated $P",
    "chmod g+w $P",
    "ln $P $Q",
    "mv $P $Q && ln -s $PWD/$Q $P",
    "mv $P ../away && mv $Q $P && mv ../away $Q",
    "git init -q $P",
    "rm -rf $P; mkfifo $P",
    "mkdir -p $P",
    "echo '* text eol=crlf' > .gitattributes",
    "git add -A; git commit -qm own; echo true > .git/hooks/pre-commit",
];

#[test]
fn a_recycled_tree_equals_a_fresh_one() {
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let cases = (script(COMMITS, 14), script(JOBS, 6), script(COMMITS, 5));
    for case in 0..40 {
        let (first, job, second) = cases.new_tree(&mut runner).unwrap().current();
        let bench = Bench::new(&format!("{first}; git add -A"));
        let next = format!("{second}; git add -A; git commit -q --allow-empty -m next; git rev-parse HEAD");
        let commit = match case % 3 {
            0 => bench.source.commit.clone(),
            _ => shell(&bench.folder.path().join("origin"), &next).parse().unwrap(),
        };
        let (recycled, fresh) =
            (bench.recycled(&bench.job(&job), &commit), at(bench.empty("fresh"), &commit));
        checkout::run(&fresh, &fresh, &commit, None).unwrap();
        assert_eq!(
            shell(&recycled.tree, SURVEY),
            shell(&fresh.tree, SURVEY),
            "{first}\n--\n{job}\n--\n{second}"
        );
        let dates = shell(&recycled.tree, "git ls-files -z | xargs -0 -r stat -c %.9Y");
        assert!(dates.lines().is_sorted(), "{first}\n--\n{job}\n--\n{second}\n--\n{dates}");
        assert!(whole_work(&recycled).is_empty(), "{first}\n--\n{job}\n--\n{second}");
    }
}

#[test]
fn a_file_moves_over_only_if_its_content_is_right_whatever_its_times_say() {
    let bench = Bench::new("echo same > kept; git add .");
    let used = bench.job("true");
    let (file, index) = (used.tree.join("a.txt"), used.git_folder.join("index"));
    let kept = used.tree.join("kept").metadata().unwrap().ino();

    // Only the first write to a mapped page dates its file.
    let opened = fs::File::options().read(true).write(true).open(&file).unwrap();
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: it maps the first byte of an open file, at an address that the kernel picks.
    let page =
        unsafe { libc::mmap(std::ptr::null_mut(), 1, rights, libc::MAP_SHARED, opened.as_raw_fd(), 0) };
    assert_ne!(page, libc::MAP_FAILED);
    // SAFETY: the byte is mapped, and stays so.
    let write = |byte| unsafe { page.cast::<u8>().write_volatile(byte) };
    write(b'o');
    let mut entries = git2::Index::open(&index).unwrap();
    let mut entry = entries.get_path("a.txt".as_ref(), 0).unwrap();
    files::note_status(&mut entry, &file.metadata().unwrap());
    entries.add(&entry).and_then(|()| entries.write()).unwrap();
    checkout::date_after_files(&index, &entries).unwrap();
    write(b'X');
    assert_eq!(fs::read(&file).unwrap(), b"Xne\n");

    let next = bench.recycled(&used, &bench.source.commit);
    assert_eq!(fs::read(next.tree.join("a.txt")).unwrap(), b"one\n");
    assert_eq!(
        (next.tree.join("kept").metadata().unwrap().ino(), used.tree.join("kept").exists()),
        (kept, false)
    );
}
