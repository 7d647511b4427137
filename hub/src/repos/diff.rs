//! A job's change as a patch, a summary or a list of files.

use super::{JobObjects, blame, blocking};
use git2::{Delta, Diff, DiffStatsFormat, Patch};
use muster_common::Error;
use muster_common::base::ids::CommitId;
use muster_common::git::transfer::PIECE;
use muster_proto::v1::{ChangedFile, DiffChunk, DiffFormat};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;

const FILES_IN_A_CHUNK: usize = 500;
const STAT_WIDTH: usize = 80;
/// Comparing two files takes several times their size in memory. A larger one counts as binary.
const MAX_TEXT_FILE: i64 = 32 << 20;
const MAX_DIFFS: usize = 128;

/// Each holds a thread for as long as its reader takes, and storing logs and results needs such threads too.
static DIFFS: Semaphore = Semaphore::const_new(MAX_DIFFS);

type Sender = mpsc::Sender<Result<DiffChunk, Error>>;

impl JobObjects {
    pub(crate) fn diff(
        self,
        from: CommitId,
        to: CommitId,
        format: DiffFormat,
    ) -> ReceiverStream<Result<DiffChunk, Error>> {
        self.stream(move |objects, sender| objects.send_diff(&from, &to, format, sender))
    }

    /// Each commit of `tip` that none of `known` has, oldest first, as `git log --patch` shows it.
    pub(crate) fn log(self, tip: CommitId, known: Vec<CommitId>) -> ReceiverStream<Result<DiffChunk, Error>> {
        self.stream(move |objects, sender| {
            let repository = objects.open()?;
            let known: Vec<_> = known.iter().map(|known| known.oid()).collect();
            for commit in muster_common::git::objects::commits_between(&repository, &known, &[tip.oid()])?
                .into_iter()
                .rev()
            {
                let commit = repository.find_commit(commit)?;
                let message: String = String::from_utf8_lossy(commit.message_bytes())
                    .lines()
                    .map(|line| format!("    {line}\n"))
                    .collect();
                send_text(
                    format!("commit {}\nAuthor: {}\n\n{message}\n", commit.id(), commit.author()).as_bytes(),
                    sender,
                )?;
                let before = commit.parents().next().map(|parent| parent.tree()).transpose()?;
                let mut options = git2::DiffOptions::new();
                send_patch(
                    &repository.diff_tree_to_tree(
                        before.as_ref(),
                        Some(&commit.tree()?),
                        Some(options.max_size(MAX_TEXT_FILE)),
                    )?,
                    None,
                    sender,
                )?;
            }
            Ok(())
        })
    }

    /// A file as it is before the change or after it. `None` if it is not there, or is larger than `most_bytes`.
    pub(crate) async fn file(
        self,
        ends: [CommitId; 2],
        is_before: bool,
        path: String,
        most_bytes: usize,
    ) -> Result<Option<Vec<u8>>, Error> {
        blocking(move || {
            let repository = self.open()?;
            let entry =
                trees(&repository, &ends[0], &ends[1])?[usize::from(!is_before)].get_path(path.as_ref());
            let id = match entry {
                Err(error) if error.code() == git2::ErrorCode::NotFound => return Ok(None),
                Ok(entry) if entry.kind() != Some(git2::ObjectType::Blob) => return Ok(None),
                entry => entry?.id(),
            };
            let fits = repository.odb()?.read_header(id)?.0 <= most_bytes;
            Ok(fits.then(|| repository.find_blob(id).map(|blob| blob.content().to_vec())).transpose()?)
        })
        .await
    }

    fn stream(
        self,
        send: impl FnOnce(&Self, &Sender) -> anyhow::Result<()> + Send + 'static,
    ) -> ReceiverStream<Result<DiffChunk, Error>> {
        let (sender, chunks) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let Ok(_place) = DIFFS.try_acquire() else {
                let why = format!("the hub is sending {MAX_DIFFS} diffs already; try again later");
                return drop(sender.blocking_send(Err(Error::exhausted(why))));
            };
            if let Err(error) = send(&self, &sender) {
                let _ = sender.blocking_send(Err(blame(error)));
            }
        });
        ReceiverStream::new(chunks)
    }

    fn send_diff(
        &self,
        from: &CommitId,
        to: &CommitId,
        format: DiffFormat,
        sender: &Sender,
    ) -> anyhow::Result<()> {
        let repository = self.open()?;
        let diff = compare(&repository, from, to)?;
        match format {
            DiffFormat::Unspecified => send_patch(&diff, Some(&repository), sender),
            DiffFormat::Stat => send_text(&diff.stats()?.to_buf(DiffStatsFormat::FULL, STAT_WIDTH)?, sender),
            DiffFormat::Files => send_files(&diff, sender),
        }
    }
}

fn trees<'a>(
    repository: &'a git2::Repository,
    from: &CommitId,
    to: &CommitId,
) -> anyhow::Result<[git2::Tree<'a>; 2]> {
    let tree = |commit: &CommitId| repository.find_commit(commit.oid())?.tree();
    super::parts::with_submodules_inline(repository, [tree(from)?, tree(to)?])
}

pub(super) fn compare<'a>(
    repository: &'a git2::Repository,
    from: &CommitId,
    to: &CommitId,
) -> anyhow::Result<Diff<'a>> {
    let mut diff = compare_paths(repository, from, to)?;
    diff.find_similar(Some(git2::DiffFindOptions::new().renames(true)))?;
    Ok(diff)
}

/// It finds no renames, and so reads no file.
pub(super) fn compare_paths<'a>(
    repository: &'a git2::Repository,
    from: &CommitId,
    to: &CommitId,
) -> anyhow::Result<Diff<'a>> {
    // `git apply` takes a binary file only with its full ids.
    let mut options = git2::DiffOptions::new();
    options.id_abbrev(40);
    let [from, to] = trees(repository, from, to)?;
    Ok(repository.diff_tree_to_tree(Some(&from), Some(&to), Some(options.max_size(MAX_TEXT_FILE)))?)
}

pub(super) fn status_of(delta: Delta) -> &'static str {
    match delta {
        Delta::Added => "added",
        Delta::Deleted => "deleted",
        Delta::Renamed => "renamed",
        _ => "modified",
    }
}

fn send_text(text: &[u8], sender: &Sender) -> anyhow::Result<()> {
    for piece in text.chunks(PIECE) {
        sender.blocking_send(Ok(DiffChunk { text: piece.to_vec(), files: Vec::new() }))?;
    }
    Ok(())
}

/// Binary files are only named, unless there is a repository to read their `contents` from.
fn send_patch(diff: &Diff<'_>, contents: Option<&git2::Repository>, sender: &Sender) -> anyhow::Result<()> {
    let mut text = Vec::new();
    diff.print(git2::DiffFormat::Patch, |delta, _, line| {
        if let Some(repository) = contents.filter(|_| line.origin() == 'B') {
            let send = |piece: &[u8]| send_text(piece, sender);
            return send(&std::mem::take(&mut text))
                .and_then(|()| super::binary_patch::write(repository, &delta, send))
                .is_ok();
        }
        if let origin @ ('+' | '-' | ' ') = line.origin() {
            text.push(origin as u8);
        }
        text.extend(line.content());
        text.len() < PIECE || send_text(&std::mem::take(&mut text), sender).is_ok()
    })?;
    send_text(&text, sender)
}

pub(super) fn path_of(file: git2::DiffFile<'_>) -> String {
    String::from_utf8_lossy(file.path_bytes().unwrap_or_default()).into_owned()
}

fn send_files(diff: &Diff<'_>, sender: &Sender) -> anyhow::Result<()> {
    let mut files = Vec::new();
    for (index, delta) in diff.deltas().enumerate() {
        let lines = Patch::from_diff(diff, index)?.map(|patch| patch.line_stats()).transpose()?;
        let (_, additions, deletions) = lines.unwrap_or_default();
        files.push(ChangedFile {
            path: path_of(delta.new_file()),
            status: status_of(delta.status()).to_owned(),
            additions: additions as u64,
            deletions: deletions as u64,
        });
        if files.len() == FILES_IN_A_CHUNK || index + 1 == diff.deltas().len() {
            sender.blocking_send(Ok(DiffChunk { text: Vec::new(), files: std::mem::take(&mut files) }))?;
        }
    }
    Ok(())
}
