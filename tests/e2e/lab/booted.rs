//! A Debian machine with systemd, booted in a container from what `tests/bare-machine` makes. It has no network, none
//! of this machine's devices, and cannot write to the kernel's settings but for those of its own network.

use crate::lab::components::output_of;
use crate::lab::{Ran, until};
use std::path::Path;
use std::process::Command;

const BOOT: &str = r#"for hierarchy in $(awk '$2 ~ "^/sys/fs/cgroup" { print $2 }' /proc/mounts); do
  mount -o remount,bind,rw "$hierarchy"
done
# A user namespace may mount /proc only where one is wholly in sight.
mkdir -pm 700 /mnt/whole; mkdir -p /mnt/whole/proc; mount -t proc proc /mnt/whole/proc
mount --bind /proc/sys/net /proc/sys/net; mount -o remount,bind,rw /proc/sys/net
mount --make-rshared /
exec /sbin/init"#;

/// Its name is that of its image and of its container. Dropping it removes both.
pub(crate) struct Booted(String);

impl Booted {
    /// The release is at `/srv/dist` there.
    pub(crate) fn start(made: &str, release: &Path) -> Self {
        let booted = Self(format!("muster-test-booted-{}", muster_common::base::ids::random_id()));
        let (name, root) = (booted.0.as_str(), format!("{made}/root.tar"));
        output_of("docker", &["import", "--change", "LABEL muster-test=booted", &root, name]).unwrap();
        let flags = "run --detach --network none --cgroupns private --cpu-shares 256 --hostname bare --env container=docker \
             --cap-add SYS_ADMIN --cap-add NET_ADMIN --cap-add SYS_PTRACE \
             --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
             --tmpfs /run:exec --tmpfs /run/lock --tmpfs /tmp:exec --volume /var/lib";
        let volumes =
            [format!("{made}/packages:/srv/packages:ro"), format!("{}:/srv/dist:ro", release.display())];
        let rest =
            ["--volume", &volumes[0], "--volume", &volumes[1], "--name", name, name, "sh", "-ec", BOOT];
        output_of("docker", &flags.split_whitespace().chain(rest).collect::<Vec<_>>()).unwrap();
        until("systemd has booted", || booted.run("systemctl is-active multi-user.target").code == 0);
        booted
    }

    /// As root. It waits for as long as that takes, since installing an engine and building an image are slow.
    pub(crate) fn run(&self, script: &str) -> Ran {
        let output = Command::new("docker")
            .args(["exec", &self.0, "timeout", "1800", "sh", "-ec", script])
            .output()
            .unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        Ran { code: output.status.code().unwrap(), bytes: output.stdout, stdout, stderr }
    }

    /// Standard output, trimmed, of a script that must succeed.
    #[track_caller]
    pub(crate) fn ok(&self, script: &str) -> String {
        let ran = self.run(script);
        assert_eq!(ran.code, 0, "{script}\n{}{}", ran.stdout, ran.stderr);
        ran.stdout.trim().to_owned()
    }
}

impl Drop for Booted {
    fn drop(&mut self) {
        let _ = output_of("docker", &["rm", "--force", "--volumes", &self.0]);
        let _ = output_of("docker", &["image", "rm", &self.0]);
    }
}
