//! Each way to get Muster gives a program that works away from the source, for an ordinary user.

use crate::lab::components::{self, output_of};
use crate::lab::release::{self, PROJECT};
use crate::lab::{Kind, Lab, Repo, assert_has};
use muster_common::VERSION;
use std::path::Path;

fn both_executors() -> Result<[Kind; 2], String> {
    Ok([Kind::host()?, Kind::docker()?])
}

#[track_caller]
fn runs_a_job(program: &Path, kinds: [Kind; 2]) {
    for kind in kinds {
        let lab = Lab::new();
        let user = lab.machine_of("user", components::ordinary_user()).with_binary(program);
        user.ok(&[&["up"], &kind.flags()[..]].concat());
        let repo = Repo::new(&user, "repo");
        let job = repo.job(&[], "echo hello > made");
        assert_eq!(job["posture"], kind.posture());
        assert_eq!(repo.file(&job, "made"), "hello");
    }
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn the_tarball_and_the_deb_each_hold_a_working_program_with_its_manual() {
    let (kinds, lab) = (need!(both_executors()), Lab::new());
    let (dist, machine) = (need!(release::copy_to(lab.path("dist"))), lab.machine("user"));
    let dist = dist.display();
    assert_eq!(machine.shell(&format!("cd {dist}; sha256sum --check SHA256SUMS")).lines().count(), 3);
    let fields = machine.shell(&format!(
        "tar -xzf {dist}/*.tar.gz; dpkg-deb --extract {dist}/*.deb deb; dpkg-deb --field {dist}/*.deb Version Depends"
    ));
    assert_has(&fields, &format!("Version: {VERSION}\nDepends: libc6 (>= "));
    machine.shell("chmod a+x . ..");
    for program in [format!("{}/muster", release::name()), "deb/usr/bin/muster".to_owned()] {
        runs_a_job(&machine.folder.join(program), kinds);
    }
    assert_has(&machine.shell("zcat deb/usr/share/man/man1/muster-node-leave.1.gz"), r"\-\-force");
    for file in [
        "bash-completion/completions/muster",
        "zsh/vendor-completions/_muster",
        "fish/vendor_completions.d/muster.fish",
    ] {
        assert_has(&machine.shell(&format!("cat deb/usr/share/{file}")), "drain");
    }
}

/// Both are built from the last commit, and without optimisation, which would take half an hour.
#[test]
#[ignore = "slow; tests/run --full runs it"]
fn cargo_builds_a_working_program_from_a_git_url_and_from_the_packaged_crates() {
    let (kinds, lab) = (need!(both_executors()), Lab::new());
    let script = r#"cd "$1"; umask 022; export CARGO_TARGET_DIR="$3"
        git clone --quiet "$2" source
        cargo install --quiet --locked --debug --git "file://$PWD/source" --root from-git muster-fleet
        rm -f "$3/debug/muster"
        # Verifying each crate by itself would build the dependencies five times. The program's build uses them all.
        (cd source; cargo package --quiet --locked --workspace --no-verify)
        mkdir -p crates/.cargo; cd crates
        for name in proto common hub node fleet; do
            mkdir $name; tar -xzf "$3/package/muster-$name-$4.crate" -C $name --strip-components 1
            [ $name = fleet ] || echo "patch.crates-io.muster-$name.path = '$name'" >> .cargo/config.toml
        done
        (cd fleet; cargo build --quiet --offline)
        cd ..
        install -D "$3/debug/muster" from-crates/bin/muster
        rm -rf source crates"#;
    let (folder, target) = (lab.path(""), concat!(env!("CARGO_TARGET_TMPDIR"), "/installs"));
    output_of("sh", &["-ec", script, "sh", folder.to_str().unwrap(), PROJECT, target, VERSION]).unwrap();
    for way in ["from-git", "from-crates"] {
        runs_a_job(&lab.path(way).join("bin/muster"), kinds);
    }
}
