//! The flags of this machine's node, and how they carry over from one start to the next.

use super::launch::Launch;
use anyhow::{Context as _, Result};
use clap::Parser;
use muster_common::base::home::{Daemon, Home};
use muster_common::config::settings::{ExecutorChoice, Settings, values};
use muster_common::job::spec::{self, Labels};
use std::ffi::OsString;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

/// The flags that `up` and `node serve` share.
#[derive(clap::Args, Default, PartialEq)]
pub(crate) struct NodeFlags {
    /// docker: jobs run in containers; host: in the host sandbox, which confines them too; auto: docker if an engine
    /// answers and an image is configured [default: auto]
    #[arg(long, value_parser = values::executor)]
    executor: Option<ExecutorChoice>,
    /// The image for jobs that name none
    #[arg(long, value_name = "REF", value_parser = values::image)]
    image: Option<String>,
    /// How many jobs run at once [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = values::slots)]
    slots: Option<u32>,
    /// A label that jobs can ask for
    #[arg(long, value_name = "K=V", value_parser = values::key_value)]
    label: Vec<(String, String)>,
}

impl NodeFlags {
    pub(super) fn with_image(image: Option<String>) -> Self {
        Self { image, ..Self::default() }
    }

    pub(crate) fn over(&self, settings: &Settings) -> Result<Settings> {
        let labels = settings.labels.clone().into_iter().chain(self.label.clone()).collect();
        spec::check_labels(&labels)?;
        Ok(Settings {
            executor: self.executor.unwrap_or(settings.executor),
            image: self.image.clone().or(settings.image.clone()),
            slots: self.slots.or(settings.slots),
            labels,
            ..settings.clone()
        })
    }
}

/// The flags of a `muster node serve`.
#[derive(Parser, Default)]
#[command(no_binary_name = true)]
pub(super) struct ServeFlags {
    #[command(flatten)]
    pub node: NodeFlags,
    #[arg(long)]
    allow_host: Vec<String>,
    #[arg(long)]
    json: bool,
    #[arg(long)]
    by_up: bool,
}

impl ServeFlags {
    fn read(words: impl IntoIterator<Item: Into<OsString> + Clone>) -> Result<Self> {
        Self::try_parse_from(words).ok().context(
            "the node has flags that this Muster does not know; run `muster down`, and then `muster up`",
        )
    }

    /// Those that the node last had from `muster up`.
    pub(super) fn of_last_launch(home: &Home) -> Result<Self> {
        Self::read(Launch::of(home, Daemon::Node).map(|launch| launch.flags).unwrap_or_default())
    }

    /// Those that `muster up` keeps. A running node's come from its process, so it does not matter who started it.
    pub(super) fn kept(home: &Home) -> Result<Self> {
        let Some(pid) = home.running(Daemon::Node).map(Pid::from_u32) else {
            return if home.stop_mark().exists() { Ok(Self::default()) } else { Self::of_last_launch(home) };
        };
        let (mut system, only_command) =
            (System::new(), ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always));
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_command);
        let words = system.process(pid).into_iter().flat_map(|process| process.cmd());
        Self::read(words.skip_while(|word| *word != "serve").skip(1))
    }

    pub(super) fn with(self, given: &NodeFlags) -> Self {
        let labels: Labels = self.node.label.into_iter().chain(given.label.clone()).collect();
        let node = NodeFlags {
            executor: given.executor.or(self.node.executor),
            image: given.image.clone().or(self.node.image),
            slots: given.slots.or(self.node.slots),
            label: labels.into_iter().collect(),
        };
        Self { node, ..self }
    }

    /// Those that are not given again, and keep a setting from having its effect.
    pub(super) fn hiding(&self, settings: &Settings, given: &NodeFlags) -> Vec<String> {
        fn hides<T: PartialEq + ToString>(name: &str, [kept, given, set]: [Option<T>; 3]) -> Option<String> {
            let (kept, _) = kept.zip(set).filter(|(kept, set)| given.is_none() && kept != set)?;
            Some(format!("--{name} {}", kept.to_string()))
        }
        let NodeFlags { executor, image, slots, label } = &self.node;
        let set_executor = Some(settings.executor).filter(|set| *set != ExecutorChoice::Auto);
        let others = [
            hides("executor", [*executor, given.executor, set_executor]),
            hides("image", [image.as_ref(), given.image.as_ref(), settings.image.as_ref()]),
            hides("slots", [*slots, given.slots, settings.slots]),
        ];
        let labels = label.iter().filter(|(key, value)| {
            settings.labels.get(key).is_some_and(|set| set != value)
                && given.label.iter().all(|(again, _)| again != key)
        });
        others
            .into_iter()
            .flatten()
            .chain(labels.map(|(key, value)| format!("--label {key}={value}")))
            .collect()
    }

    /// Settings are not made into flags: the node reads those itself, and a flag would outlive a change to them.
    pub(super) fn words(&self, settings: &Settings, user: &str) -> Vec<String> {
        let NodeFlags { executor, image, slots, label } = &self.node;
        let mut words = Vec::from_iter(executor.map(|executor| format!("--executor={executor}")));
        words.extend(image.iter().map(|image| format!("--image={image}")));
        words.extend(slots.map(|slots| format!("--slots={slots}")));
        words.extend(label.iter().map(|(key, value)| format!("--label={key}={value}")));
        // The user alone is this command's own default, which gives way to the setting.
        if self.allow_host.iter().all(|person| person == user) {
            words.extend(settings.allow_host.is_none().then(|| format!("--allow-host={user}")));
        } else {
            words.extend(self.allow_host.iter().map(|person| format!("--allow-host={person}")));
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_flags_go_over_kept_ones_and_a_kept_one_that_hides_a_setting_is_named() {
        let read = |line: &str| ServeFlags::read(line.split(' ')).unwrap();
        let (kept, given) =
            (read("--slots=2 --image=a --label=os=a --label=gpu=no"), read("--label=gpu=yes --image=b").node);
        let labels = [("os", "b"), ("gpu", "maybe")].map(|(key, value)| (key.into(), value.into())).into();
        let settings = Settings { slots: Some(3), image: Some("c".into()), labels, ..Settings::default() };
        let flags = kept.with(&given);
        assert_eq!(
            flags.words(&settings, "me").join(" "),
            "--image=b --slots=2 --label=gpu=yes --label=os=a --allow-host=me"
        );
        assert_eq!(flags.hiding(&settings, &given), ["--slots 2", "--label os=a"]);
        assert_eq!(flags.hiding(&Settings::default(), &given), [""; 0]);
    }
}
