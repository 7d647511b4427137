//! The rustup, nvm and pyenv of the node's user work in the host sandbox, and what lies beside them stays hidden.

use crate::lab::{Kind, Lab, Machine, Repo, assert_has, components, text};
use std::path::PathBuf;

const DECOY: &str = "decoy-credential";
const BARE_PATH: &str = "/usr/bin:/bin";

/// Lays out all three, with stand-ins that say which version they are.
const LAYOUT: &str = r#"
program() { mkdir -p "${1%/*}"; printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
mkdir -p $RUSTUP/toolchains/stable $NVM/alias/lts
echo stable > $RUSTUP/settings.toml
program $CARGO/bin/cargo 'echo cargo $(cat $RUSTUP_HOME/settings.toml) $(ls $RUSTUP_HOME/toolchains)'
for version in 9.11.2 20.9.0 20.11.1 22.1.0; do
  at=$NVM/versions/node/v$version
  program $at/bin/node "echo node $version"
  program $at/bin/npm "echo npm of $version"
  mkdir -p $at/etc $at/lib/node_modules/npm
  echo $DECOY | tee $at/etc/npmrc > $at/lib/node_modules/npm/npmrc
done
echo 'lts/*' > $NVM/alias/default; echo lts/iron > "$NVM/alias/lts/*"; echo v20.9.0 > $NVM/alias/lts/iron
program $NVM/versions/node/v20.9.0/bin/global-tool 'node'
program $PYENV/versions/3.12.1/bin/python3 'echo python 3.12.1'
echo 3.12.1 > $PYENV/version
mkdir -p project/bin .config/pip; ln -s $PWD/project $PYENV/versions/linked
for file in $CARGO/credentials $CARGO/credentials.toml $CARGO/config.toml $NVM/.npmrc $PYENV/versions/3.12.1/pip.conf \
  .npmrc .pypirc .config/pip/pip.conf project/bin/deploy; do echo $DECOY > $file; done
"#;

/// Its home is closed to other users, and its daemons have a service manager's `PATH`.
fn furnished(lab: &Lab, uid: Option<u32>, [rustup, cargo, nvm, pyenv]: [&str; 4]) -> Machine {
    let machine = lab.machine_of("laptop", uid).with_env("PATH", BARE_PATH);
    machine.shell(&format!(
        "umask 022; chmod 700 .; DECOY={DECOY} RUSTUP={rustup} CARGO={cargo} NVM={nvm} PYENV={pyenv}\n{LAYOUT}"
    ));
    machine
}

const DEFAULT: [&str; 4] = [".rustup", ".cargo", ".nvm", ".pyenv"];
const VERSIONS: &str = "cargo; node; npm; global-tool; python3";
const DEFAULTS: &str = "cargo stable stable\nnode 20.9.0\nnpm of 20.9.0\nnode 20.9.0\npython 3.12.1\n";

#[track_caller]
fn assert_works_and_hides(machine: &Machine, cargo: &str) {
    let home = machine.user_home.display();
    assert_eq!(machine.run(&["--no-repo"], VERSIONS).exits(0).stdout, DEFAULTS);
    assert_eq!(machine.shell(&format!("grep -rl {DECOY} . | wc -l")), "17");
    let search = format!("grep -Rl {DECOY} {home}; grep -Rl 'echo python' {home} | wc -l");
    assert_eq!(machine.run(&["--no-repo"], &search).exits(0).stdout, "1\n");
    machine.run(&["--no-repo"], &format!("touch {home}/{cargo}/bin/planted")).exits(1).says("Read-only");
    machine.job(&["--no-repo"], "test -z \"$CARGO_HOME\"; mkdir ~/.cargo");
}

#[test]
fn toolchains_in_an_ordinary_users_home_work_and_their_credentials_stay_hidden() {
    need!(Kind::host());
    let lab = Lab::new();
    assert_works_and_hides(&furnished(&lab, components::ordinary_user(), DEFAULT), ".cargo");
}

#[test]
fn a_root_node_finds_toolchains_where_their_variables_say() {
    need!(Kind::host().and(components::root()));
    let (lab, places) = (Lab::new(), ["my/rustup", "my/cargo", "my/nvm", "my/pyenv"]);
    let mut machine = furnished(&lab, None, places);
    for (variable, place) in ["RUSTUP_HOME", "CARGO_HOME", "NVM_DIR", "PYENV_ROOT"].into_iter().zip(places) {
        machine = machine.with_env(variable, machine.user_home.join(place).to_str().unwrap());
    }
    assert_works_and_hides(&machine, "my/cargo");
    assert_eq!(machine.run(&["--no-repo"], "id -u").stdout, "61000\n");
}

#[test]
fn the_nearest_nvmrc_chooses_among_the_versions_that_are_installed_now() {
    need!(Kind::host());
    let lab = Lab::new();
    let machine = furnished(&lab, None, DEFAULT);
    let repo = Repo::new(&machine, "repo");
    repo.commit(r"echo 20 > .nvmrc; mkdir -p web/src; touch web/src/a.js; printf '# pinned\r\nv22.1.0\r\n' > web/.nvmrc");
    let script = "node; global-tool; cd web/src; npm; for name in node lts/iron 9.11; do echo $name > .nvmrc; node; done";
    assert_eq!(
        repo.run(&[], script).exits(0).stdout,
        "node 20.11.1\nnode 20.11.1\nnpm of 22.1.0\nnode 22.1.0\nnode 20.9.0\nnode 9.11.2\n"
    );
    machine.shell("rm -r .nvm/versions/node/v22.1.0");
    let ran = repo.run(&[], "cd web; node").exits(0).says("lacks the version in /job/tree/web/.nvmrc");
    assert_eq!(ran.stdout, "node 20.9.0\n");
}

#[test]
fn credentials_are_blank_even_in_a_folder_that_is_shown_whole() {
    need!(Kind::host());
    let lab = Lab::new();
    let machine = furnished(&lab, None, DEFAULT);
    machine.configure("toolchains = ['~/.cargo', '~/.pyenv', '~/.nvm/versions']");
    let home = machine.user_home.display();
    let ran = machine.run(&["--no-repo"], &format!("grep -Rl {DECOY} {home}; ls {home}/.cargo | wc -l"));
    assert_eq!(ran.exits(0).stdout, "4\n");
}

#[test]
fn a_link_that_a_step_leaves_does_not_move_the_next_steps_mounts() {
    need!(Kind::host());
    let lab = Lab::new();
    let (machine, elsewhere) = (furnished(&lab, None, DEFAULT), lab.path("elsewhere"));
    std::fs::create_dir(&elsewhere).unwrap();
    // The lab, and so this home, lies beneath /tmp, which in a sandbox is the job's.
    let setup = format!("cd /tmp; at=$(echo muster-test-*); mv $at moved; ln -s {} $at", elsewhere.display());
    machine.run(&["--no-repo", "--setup", &setup], "true").exits(125).says("left a symbolic link");
    assert!(crate::lab::entries(&elsewhere).is_empty());
}

#[test]
fn doctor_knows_of_them_and_a_setting_hides_them() {
    need!(Kind::host().and(components::system_program("python3")));
    let lab = Lab::new();
    let machine = furnished(&lab, None, DEFAULT);
    machine.shell(r"printf '#!/bin/sh\necho python 2.0.1\n' > .pyenv/versions/3.12.1/bin/python3");
    let python = || {
        let rows = machine.json(&["doctor"])["rows"].as_array().unwrap().clone();
        rows.into_iter().find(|row| row["name"] == "python3").unwrap()
    };
    machine.ok(&["up"]);
    let row = python();
    assert_has(text(&row["sandbox"]), "2.0.1 at");
    assert_has(text(&row["next_step"]), "default version of the user's rustup, nvm or pyenv");

    machine.ok(&["down"]);
    machine.configure("home_toolchains = false");
    machine.ok(&["up"]);
    assert!(python()["next_step"].is_null());
    machine
        .job(&["--no-repo"], &format!("test ! -e {}; test -z \"$RUSTUP_HOME\"", machine.user_home.display()));
}

/// Where the person who runs the tests has that tool.
fn installed(variable: &str, in_home: &str, mark: &str) -> Result<String, String> {
    let usual = std::env::home_dir().unwrap_or_default().join(in_home);
    let root = std::env::var_os(variable).map_or(usual, PathBuf::from);
    if root.join(mark).exists() {
        Ok(root.display().to_string())
    } else {
        Err(format!("there is no {in_home}/{mark}"))
    }
}

#[test]
fn the_real_rustup_builds_with_the_version_that_a_repository_names() {
    need!(Kind::host());
    let rustup = need!(installed("RUSTUP_HOME", ".rustup", "toolchains"));
    let cargo = need!(installed("CARGO_HOME", ".cargo", "bin/rustup"));
    let lab = Lab::new();
    let machine = lab.machine("laptop").with_env("PATH", BARE_PATH).with_env("RUSTUP_HOME", &rustup);
    machine.shell(&format!(
        "mkdir .cargo; ln -s {cargo}/bin .cargo/bin; echo {DECOY} > .cargo/credentials.toml"
    ));
    let repo = Repo::new(&machine, "repo");
    let script = format!(
        "cargo new -q --vcs none app; cd app; cargo run -q; ls -A {}/.cargo",
        machine.user_home.display()
    );
    assert_eq!(repo.run(&[], &script).exits(0).stdout, "Hello, world!\nbin\n");
    for name in machine.shell(&format!("ls {rustup}/toolchains | head -2")).lines() {
        repo.commit(&format!(r#"printf '[toolchain]\nchannel = "{name}"\n' > rust-toolchain.toml"#));
        let on_host = machine.shell(&format!("{rustup}/toolchains/{name}/bin/rustc --version"));
        assert_eq!(repo.ok(&["run", "--", "rustc", "--version"]), on_host);
    }
    repo.run(&[], "echo 1.1.0 > rust-toolchain; rustc --version").exits(1).says("a job cannot install one");
}

#[test]
fn the_real_pyenv_runs_the_version_that_a_repository_names() {
    need!(Kind::host());
    let pyenv = need!(installed("PYENV_ROOT", ".pyenv", "libexec/pyenv"));
    let lab = Lab::new();
    let machine = lab.machine("laptop").with_env("PATH", BARE_PATH).with_env("PYENV_ROOT", &pyenv);
    let (repo, prefix) = (Repo::new(&machine, "repo"), "python3 -c 'import sys; print(sys.prefix)'");
    assert_eq!(
        repo.run(&[], prefix).exits(0).stdout.trim(),
        machine.shell(&format!("{pyenv}/shims/{prefix}"))
    );
    let name = machine.shell(&format!("ls {pyenv}/versions | grep '^3' | tail -1"));
    repo.commit(&format!("echo {name} > .python-version"));
    let ran =
        repo.run(&[], &format!("{prefix} && python3 -m venv --without-pip ~/venv && ~/venv/bin/{prefix}"));
    assert_eq!(ran.exits(0).stdout, format!("{pyenv}/versions/{name}\n/job/home/venv\n"));
}
