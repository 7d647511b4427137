//! Folders of git objects, handled with libgit2.

use crate::base::ids::CommitId;
use anyhow::{Context, Result, bail, ensure};
use git2::{ObjectType, Odb, OdbLookupFlags, Oid, Repository};
use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// A pack's header and checksum.
const EMPTY_PACK_LENGTH: u64 = 32;
const DELTA_MEMORY: i64 = 16 << 20;

/// Makes libgit2 ignore this machine's git configuration. Call it before any thread starts.
pub fn ignore_machine_configuration() -> Result<()> {
    use git2::ConfigLevel::{Global, System, XDG};
    // SAFETY: these change libgit2's global state, which no other thread is using yet.
    unsafe {
        for level in [System, Global, XDG] {
            git2::opts::set_search_path(level, "")?;
        }
        git2::opts::set_verify_owner_validation(false)?;
        // Walks read each tree once, and would fill a cache of 256 MiB with them.
        git2::opts::set_cache_object_limit(ObjectType::Tree, 0)?;
    }
    Ok(())
}

/// A read-only view of the objects in some `objects` folders.
pub fn view(folders: &[&Path]) -> Result<Repository> {
    let odb = Odb::new()?;
    for folder in folders {
        odb.add_disk_alternate(folder.to_str().context("the path is not UTF-8")?)?;
    }
    Ok(Repository::from_odb(odb)?)
}

/// It looks at the folders again if need be, since their packs may have been merged.
pub fn contains(odb: &Odb<'_>, object: Oid) -> bool {
    odb.exists(object)
}

/// Checks and indexes a pack into `objects`. A thin pack is completed from the objects in `bases`.
pub fn index_pack(pack: &Path, objects: &Path, bases: &[&Path]) -> Result<()> {
    let folder = objects.join("pack");
    fs::create_dir_all(&folder)?;
    let mut pack = File::open(pack)?;
    if pack.metadata()?.len() == EMPTY_PACK_LENGTH {
        return Ok(());
    }
    let bases = view(bases)?;
    let odb = bases.odb()?;
    let mut indexer = git2::Indexer::new(Some(&odb), &folder, 0o444, false)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 18, &mut pack), &mut indexer)?;
    indexer.commit()?;
    Ok(())
}

/// Moves the indexed packs in one `objects` folder to another, durably and readable by everyone.
pub fn move_packs(from: &Path, to: &Path) -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let to = to.join("pack");
    // A reader takes an index to mean that its pack is there.
    for extension in ["pack", "idx"] {
        for entry in fs::read_dir(from.join("pack"))? {
            let entry = entry?;
            if entry.path().extension().is_some_and(|found| found == extension) {
                let file = File::open(entry.path())?;
                file.set_permissions(fs::Permissions::from_mode(0o444))?;
                file.sync_all()?;
                fs::rename(entry.path(), to.join(entry.file_name()))?;
            }
        }
    }
    Ok(crate::base::files::sync_folder(&to)?)
}

/// What some commits add to a set of known objects.
#[derive(Default)]
pub struct Additions {
    /// Each with its file name, if it has one, which helps to find deltas.
    pub objects: Vec<(Oid, Option<String>)>,
    /// New commits that lack a parent.
    pub shallow: BTreeSet<Oid>,
}

/// A commit's tree and parents. libgit2 refuses old commits whose author git accepts, as one with no address.
pub fn links_of(odb: &Odb<'_>, commit: Oid) -> Result<(Oid, Vec<Oid>)> {
    let object = odb.read(commit)?;
    let id = |hex: &[u8]| Oid::from_bytes(&hex::decode(hex).ok()?).ok();
    let mut lines = object.data().split(|byte| *byte == b'\n');
    let tree = lines.next().and_then(|line| id(line.strip_prefix(b"tree ")?));
    let parents = lines.map_while(|line| line.strip_prefix(b"parent ")).map(id).collect();
    tree.zip(parents).with_context(|| format!("commit {commit} is malformed"))
}

/// The commits that `tips` reach and `hidden` does not, newest first.
pub fn commits_between(repository: &Repository, hidden: &[Oid], tips: &[Oid]) -> Result<Vec<Oid>> {
    let mut walk = repository.revwalk()?;
    walk.set_sorting(git2::Sort::TOPOLOGICAL)?;
    tips.iter().try_for_each(|tip| walk.push(*tip))?;
    hidden.iter().try_for_each(|known| walk.hide(*known))?;
    if let Ok(commits) = walk.collect() {
        return Ok(commits);
    }
    // libgit2 has met a commit that it refuses. This is slower, since it reads all of history.
    let (odb, mut seen, mut found) = (repository.odb()?, HashSet::new(), Vec::new());
    for start in [hidden, tips] {
        found.clear();
        let mut pending = start.to_vec();
        while let Some(id) = pending.pop() {
            if contains(&odb, id) && seen.insert(id) {
                found.push(id);
                pending.extend(links_of(&odb, id)?.1);
            }
        }
    }
    Ok(found)
}

impl Additions {
    /// Walks from `tips` through `all` until it meets `known` objects. Fails if anything on the way is
    /// missing, but for the parents of the commits in `may_be_shallow`.
    pub fn find(
        all: &Repository,
        known: &Repository,
        tips: &[Oid],
        may_be_shallow: &[CommitId],
    ) -> Result<Self> {
        let (all_objects, known) = (all.odb()?, known.odb()?);
        let may_be_shallow: HashSet<Oid> = may_be_shallow.iter().map(CommitId::oid).collect();
        let mut additions = Self::default();
        let mut seen = HashSet::new();
        let mut pending: Vec<_> = tips.iter().map(|tip| (*tip, ObjectType::Commit, None)).collect();
        while let Some((id, expected, name)) = pending.pop() {
            // Looking again for each new file would be slow, and a known one that is taken for new only costs its room.
            let is_known = || {
                if expected == ObjectType::Commit {
                    contains(&known, id)
                } else {
                    known.exists_ext(id, OdbLookupFlags::NO_REFRESH)
                }
            };
            if !seen.insert(id) || is_known() {
                continue;
            }
            let (_, kind) =
                all_objects.read_header(id).with_context(|| format!("{expected} {id} is missing"))?;
            ensure!(kind == expected, "{id} is a {kind} where a {expected} belongs");
            additions.objects.push((id, name));
            if kind == ObjectType::Commit {
                let (tree, parents) = links_of(&all_objects, id)?;
                pending.push((tree, ObjectType::Tree, None));
                for parent in parents {
                    if may_be_shallow.contains(&id) && !contains(&all_objects, parent) {
                        additions.shallow.insert(id);
                    } else {
                        pending.push((parent, ObjectType::Commit, None));
                    }
                }
            } else if kind == ObjectType::Tree {
                for entry in &all.find_tree(id)? {
                    match entry.kind() {
                        // A submodule's commit goes along with the tree that names it, if it is at hand.
                        Some(ObjectType::Commit) if !contains(&all_objects, entry.id()) => {}
                        Some(_) if seen.contains(&entry.id()) => {}
                        Some(kind) => pending.push((entry.id(), kind, entry.name().map(str::to_owned))),
                        None => bail!("tree {id} is malformed"),
                    }
                }
            }
        }
        Ok(additions)
    }

    /// `folders` are those that `all` has its objects in. The file must be open for reading too.
    pub fn write_pack(&self, all: &Repository, folders: &[std::path::PathBuf], file: &File) -> Result<()> {
        self.write_pack_while(all, folders, file, || true)
    }

    /// It gives up once it is no longer wanted.
    pub fn write_pack_while(
        &self,
        all: &Repository,
        folders: &[std::path::PathBuf],
        file: &File,
        is_wanted: impl Fn() -> bool + Clone + 'static,
    ) -> Result<()> {
        let (mut builder, odb, mut large_blobs) = (pack_builder(all)?, all.odb()?, Vec::new());
        let goes_on = is_wanted.clone();
        builder.set_progress_callback(move |_, _, _| goes_on())?;
        for (id, name) in &self.objects {
            match super::large::is_large(&odb, *id) {
                true => large_blobs.push(*id),
                false => builder.insert_object(*id, name.as_deref())?,
            }
        }
        write_built_pack(&mut builder, file)?;
        if large_blobs.is_empty() {
            return Ok(());
        }
        let mut pack = super::pack_file::Appender::to(file)?;
        for id in large_blobs {
            ensure!(is_wanted(), "nobody wants the pack any more");
            pack.add_blob(odb.read_header(id)?.0 as u64, super::large::read(&odb, folders, id)?)?;
        }
        pack.finish()
    }
}

/// One that looks for deltas within a bounded amount of memory. The repository must be Muster's own.
pub fn pack_builder(repository: &Repository) -> Result<git2::PackBuilder<'_>> {
    // libgit2 takes these only from a file. It also tries no delta for a blob that is larger than the second.
    for setting in ["pack.windowMemory", "pack.deltaCacheSize"] {
        let _ = repository.config().and_then(|mut config| config.set_i64(setting, DELTA_MEMORY));
    }
    Ok(repository.packbuilder()?)
}

fn write_built_pack(builder: &mut git2::PackBuilder<'_>, file: &File) -> Result<()> {
    let mut writer = BufWriter::new(file);
    let mut written = Ok(());
    let built = builder.foreach(|bytes| {
        written = writer.write_all(bytes);
        written.is_ok()
    });
    written?;
    built?;
    Ok(writer.flush()?)
}

/// Lays out an empty git directory that borrows the objects in other `objects` folders.
pub fn create_borrowing_repository(git_dir: &Path, borrowed: &[&Path], shallow: &[CommitId]) -> Result<()> {
    for folder in ["objects/info", "objects/pack", "refs/heads", "refs/tags"] {
        fs::create_dir_all(git_dir.join(folder))?;
    }
    fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n")?;
    let alternates: String = borrowed.iter().map(|folder| format!("{}\n", folder.display())).collect();
    fs::write(git_dir.join("objects/info/alternates"), alternates)?;
    if !shallow.is_empty() {
        fs::write(
            git_dir.join("shallow"),
            shallow.iter().map(|commit| format!("{commit}\n")).collect::<String>(),
        )?;
    }
    Ok(())
}

/// Unlike `Repository::open_bare`, this heeds the `shallow` file.
pub fn open_repository(git_dir: &Path) -> Result<Repository> {
    use git2::RepositoryOpenFlags as Flags;
    Ok(Repository::open_ext(git_dir, Flags::NO_SEARCH | Flags::NO_DOTGIT | Flags::BARE, [""; 0])?)
}
