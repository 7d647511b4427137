//! Chooses among nvm's versions of Node. nvm is a function of a login shell, which no step has, so a sandbox gets
//! shims that look for the nearest `.nvmrc`.

use crate::base::folders;
use crate::base::sandbox_dir::{NVM_SHIMS, STANDARD_PATH};
use anyhow::Result;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Other programs start with `env node`, and so come by a shim too.
const SHIMMED: [&str; 3] = ["node", "npm", "npx"];
/// As in `default`, `lts/*`, `lts/jod`, `v22.11.0`.
const MAX_ALIAS_CHAIN: usize = 8;

pub(super) struct Nvm {
    /// The folder of programs for each thing that a `.nvmrc` may say, without a leading `v`.
    programs: BTreeMap<String, PathBuf>,
    default: PathBuf,
    is_default_the_systems: bool,
}

impl Nvm {
    /// `None` if no version is installed.
    pub(super) fn read(root: &Path, versions: Vec<PathBuf>) -> Option<Self> {
        let numbered = |version: PathBuf| {
            let numbers = version.file_name()?.to_str()?.strip_prefix('v')?.split('.');
            Some((
                numbers.map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()?,
                version.join("bin"),
            ))
        };
        let mut programs = BTreeMap::new();
        // Oldest first, so that each name ends up with the newest version that it fits.
        for (numbers, bin) in versions.into_iter().filter_map(numbered).collect::<BTreeMap<_, _>>() {
            let numbers = muster_common::base::wire::strings(numbers);
            let starts = (1..=numbers.len()).map(|length| numbers[..length].join("."));
            programs.extend(starts.chain(["node".into(), "stable".into()]).map(|name| (name, bin.clone())));
        }
        let newest = programs.get("node")?.clone();
        let system = std::env::split_paths(STANDARD_PATH).find(|folder| folder.join("node").exists());
        programs.extend(system.clone().map(|folder| ("system".to_owned(), folder)));
        let aliases = aliases(&root.join("alias"));
        for name in aliases.keys() {
            let chain = std::iter::successors(Some(name), |name| aliases.get(*name));
            let found = chain.take(MAX_ALIAS_CHAIN).last().and_then(|end| programs.get(without_v(end)));
            programs.extend(found.cloned().map(|bin| (without_v(name).to_owned(), bin)));
        }
        let default = programs.get("default").or(system.as_ref()).cloned().unwrap_or(newest);
        Some(Self { programs, is_default_the_systems: Some(&default) == system.as_ref(), default })
    }

    pub(super) fn path(&self) -> impl Iterator<Item = PathBuf> {
        [NVM_SHIMS.into()].into_iter().chain((!self.is_default_the_systems).then(|| self.default.clone()))
    }

    pub(super) fn write_shims(&self, folder: &Path) -> Result<()> {
        folders::create_open(folder)?;
        let script = self.script()?;
        for shim in SHIMMED.map(|name| folder.join(name)) {
            std::fs::write(&shim, &script)?;
            folders::set_mode(&shim, 0o755)?;
        }
        Ok(())
    }

    /// A version that is missing is not an error, because an agent that is written for Node must still start.
    pub(super) fn script(&self) -> Result<String> {
        let quoted = |text: &str| shlex::try_quote(text).map(String::from);
        let mut cases = String::new();
        for (name, bin) in &self.programs {
            cases += &format!("  ({}) bin={} ;;\n", quoted(name)?, quoted(&bin.to_string_lossy())?);
        }
        let default = quoted(&self.default.to_string_lossy())?;
        Ok(format!(
            r#"#!/bin/sh
folder=$PWD wanted= bin={default}
while [ ! -f "$folder/.nvmrc" ] && [ "$folder" != "${{folder%/*}}" ]; do folder=${{folder%/*}}; done
if [ -f "$folder/.nvmrc" ]; then
  wanted=$(sed -e 's/#.*//' -e 's/[[:space:]]//g' -e '/=/d' -e '/^$/d' -e q "$folder/.nvmrc")
fi
case ${{wanted#v}} in
  ('') ;;
{cases}  (*) echo "muster: nvm on this node lacks the version in $folder/.nvmrc, so the default one runs" >&2 ;;
esac
exec "$bin/${{0##*/}}" "$@"
"#
        ))
    }
}

fn without_v(name: &str) -> &str {
    name.strip_prefix('v').unwrap_or(name)
}

/// Each is a file that holds a version or another alias.
fn aliases(folder: &Path) -> BTreeMap<String, String> {
    let files =
        [folder.to_owned(), folder.join("lts")].map(|folder| folders::entries(&folder).unwrap_or_default());
    let read = |file: PathBuf| {
        let name = file.strip_prefix(folder).ok()?.to_str()?.to_owned();
        Some((name, std::fs::read_to_string(&file).ok()?.trim().to_owned()))
    };
    files.into_iter().flatten().filter_map(read).collect()
}
