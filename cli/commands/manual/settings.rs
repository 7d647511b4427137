//! What the manual says of each setting. The names, the defaults and which are the fleet's policy come from `Settings`.

use super::reference::table;
use muster_common::agent::usage::Money;
use muster_common::config::settings::{NAMES, Settings};
use std::fmt::Display;
use std::time::Duration;

fn plain(value: impl Display) -> String {
    format!("`{value}`")
}

fn list(items: Vec<String>) -> String {
    plain(format!("{items:?}"))
}

/// In the largest of these units that divides it.
fn in_units(amount: u64, units: &[(u64, &str)]) -> String {
    let (size, name) = units.iter().find(|(size, _)| amount.is_multiple_of(*size)).unwrap();
    format!("`{}{name}`", amount / size)
}

fn size(bytes: u64) -> String {
    in_units(bytes, &[(1 << 30, "GiB"), (1 << 20, "MiB"), (1, "")])
}

fn time(time: Duration) -> String {
    in_units(time.as_secs(), &[(86_400, "d"), (3600, "h"), (60, "m"), (1, "s")])
}

fn dollars(money: Option<Money>) -> String {
    plain(money.unwrap().dollars())
}

fn tokens(count: Option<u64>) -> String {
    in_units(count.unwrap(), &[(1_000_000, "M"), (1, "")])
}

/// For a setting that starts out empty. The words say what happens then.
fn unset<T: Default + PartialEq>(words: &'static str) -> impl Fn(T) -> String {
    move |value| {
        assert!(value == T::default(), "a setting whose default reads `{words}` has a value");
        words.to_owned()
    }
}

fn is_policy(name: &str) -> bool {
    let mut settings = Settings::default();
    settings.inherit(&format!(r#"{{"{name}": "default"}}"#)).is_ok() && settings.fleet_wide().contains(name)
}

/// Each line has a setting, the function that words its default, and its meaning.
macro_rules! described {
    ($($heading:literal { $($name:ident, $default:expr, $meaning:literal;)+ })+) => {
        pub(super) fn tables() -> String {
            let described = [$($(stringify!($name)),+),+];
            let missing: Vec<_> = NAMES.iter().filter(|name| !described.contains(name)).collect();
            assert!(missing.is_empty(), "describe {missing:?} in {}", file!());
            let defaults = Settings::default();
            [$(format!("\n## {}\n{}", $heading, table(&["setting", "default", "meaning"], [$(vec![
                format!("`{}`{}", stringify!($name), if is_policy(stringify!($name)) { " †" } else { "" }),
                $default(defaults.$name),
                $meaning.to_owned(),
            ]),+]))),+].concat()
        }
    };
}

described! {
    "Hub and node" {
        log_level, plain, "How much a daemon logs: `error`, `warn`, `info` or `debug`";
        log_format, plain, "`json` writes one object on each line";
        max_daemon_log_size, size, "The size at which a daemon's [own log](#logs) is rotated";
        min_free_disk, size, "With less [free space](disk.md#when-a-disk-fills) than this, a daemon takes no new work";
        extra_ca, unset(""), "PEM files of authorities to trust beside the system's. A node uses them for confined jobs and their proxies, a hub for forges, webhooks, its sign-in provider and PostgreSQL, and `muster login URL` for the console";
    }
    "The hub's addresses and storage" {
        listen, unset("as last time; at first `0.0.0.0:7411`, or `127.0.0.1:0` with `up`"), "Where nodes and command lines connect. Port 0 takes a free port and keeps it";
        advertise, unset("the listen address, or the machine's name and addresses"), "The addresses that go into tokens";
        console, unset("as last time; at first `127.0.0.1:0`"), "The address of the [console](console.md#serving-it-to-other-machines) and the JSON API";
        console_url, unset(""), "The console's `https` address, which it needs beyond loopback. Without a certificate, this declares a reverse proxy";
        console_certificate, unset(""), "The PEM file of the certificate with which the console serves TLS";
        console_key, unset(""), "The PEM file of that certificate's key";
        database, unset("SQLite"), "A `postgres://` URL, which [several hubs](scaling.md) may share";
        blobs, unset("a folder"), "`s3://BUCKET/PREFIX`, for logs, packs and results";
        master_key, unset("`hub/master.key`, which only a hub on SQLite makes"), "64 hex digits, which encrypt the certificate authority's key and the secrets";
        master_key_file, unset(""), "A file that contains the master key";
        leader_lease, time, "How long the leading hub may be silent before another takes over";
    }
    "The hub's policy" {
        lease, time, "How long a node may be away before its jobs are lost or [retried](fleet.md#leases)";
        node_certificate_lifetime, time, "How long a node's certificate lasts. The node renews it half way";
        max_log_size, size, "The [limit](limits.md#limits-that-you-can-raise) on each attempt's log";
        max_result_size, size, "The limit on a result's pack";
        max_repository_size, size, "The limit on all of a repository's packs together";
        max_queued_jobs, plain, "How many jobs may wait";
        max_request_rate, plain, "How many calls a second each login and each node may make";
        keep_logs, time, "When an ended job's log is [freed](disk.md)";
        keep_results, time, "When a result that has been pulled or published is freed, with its conversation";
        keep_events, time, "How long [events](api.md#events) are kept, also for a webhook that is behind";
        keep_audit, time, "How long the [audit log](api.md#the-audit-log) is kept";
        poll_every, time, "How often the hub [asks a forge](triggers.md#polling) about each trigger and each open pull request";
        prepare_ahead, plain, "Whether idle nodes [run setup](caches.md#preparing-a-new-commit) when a target branch has moved";
        prepare_every, time, "How often the hub looks whether one has";
    }
    "Signing in" {
        oidc_issuer, unset(""), "The https address of the provider through which people [sign in](sign-in.md), exactly as it names itself";
        oidc_client_id, unset(""), "The hub's id at the provider";
        oidc_client_secret, unset(""), "Its secret, unless it is a public client";
        oidc_scopes, list, "What to ask for beside `openid`. `offline_access` is added if the provider offers it";
        oidc_name_claim, plain, "The claim that gives a newcomer's name";
        oidc_groups_claim, plain, "The claim that lists a person's groups";
        oidc_admins, unset(""), "The groups whose people are admins of the hub";
        oidc_submitters, unset(""), "The groups whose people are submitters";
        oidc_viewers, unset(""), "The groups whose people are viewers";
        oidc_renew_every, time, "How often the provider is asked about each person";
        oidc_lifetime, time, "How long a sign-in lasts that is not renewed";
    }
    "Agents and spending" {
        agents, unset("the built-in ones"), "[Your own agents](agents.md#your-own-agent), and changes to the built-in ones";
        prices, unset("list prices"), "[What each model's tokens cost](usage.md#prices)";
        daily_budget, unset("no limit"), "The [dollars](usage.md#the-hubs-limits) that all agents may spend in a day, from midnight UTC";
        agent_max_cost, dollars, "The dollars at which an agent job [with no limit of its own](usage.md#a-jobs-limits) stops, or `\"none\"`";
        agent_max_tokens, tokens, "The same limit in tokens, for models with no price";
        agent_timeout, (|limit: Option<Duration>| time(limit.unwrap())), "The same limit in time";
        max_agents, unset("no limit"), "How many jobs with an agent run at once";
    }
    "The node's sandboxes" {
        executor, plain, "`docker` for containers, `host` for the host sandbox, or [`auto`](fleet.md#executors)";
        image, unset(""), "The image for jobs that name none, and for the canary";
        docker_host, unset("`DOCKER_HOST`, or `/var/run/docker.sock`"), "The engine's unix socket, also for the workbench";
        build_timeout, time, "How long a job may wait for [its image to be built](images.md)";
        built_images, plain, "How many built images are kept, beside those in use";
        allow_host, unset("see [Security](security.md#running-unconfined)"), "Who may run unconfined: names, or `@admins`";
        toolchains, unset(""), "Folders that the host sandbox shows read-only and adds to `PATH`. Jobs can read all of each, so list none that contains a credential";
        home_toolchains, plain, "Whether the host sandbox shows the user's [rustup, nvm and pyenv](environments.md#rustup-nvm-and-pyenv)";
        egress_ceiling, unset("no limit"), "[Rules](network.md#policy) outside which no job on this node reaches anything. `[]` allows nothing. A node that sets it builds no image";
        upstream_proxy, unset(""), "`http://[USER:PASSWORD@]HOST:PORT`: [your own proxy](network.md#your-own-proxy-and-authority), for all traffic of confined jobs. The daemon's `HTTPS_PROXY` is not used for that";
        attest_every, time, "How often the canary runs again";
        job_uid, plain, "The user and group of confined jobs when the node runs as root";
        max_landlock_abi, unset("the kernel's"), "The newest Landlock ABI to use";
    }
    "The node's capacity" {
        slots, unset("one for each CPU"), "How many jobs run at once";
        cpus, unset("all"), "The CPUs that jobs may reserve, and the limit of a job that asks for none";
        memory, unset("all"), "The memory that jobs may reserve, as in `16GiB`. A job that asks for none may use three quarters of it";
        max_processes, plain, "The limit on each sandbox's processes and threads";
        cgroups, plain, "Whether the host sandbox gets its [limits](limits.md#what-a-job-may-use) from cgroups";
        labels, unset(""), "What a job's `--label` can ask for";
        cache_size, size, "The most space that the node's [caches](caches.md) take together";
        keep_unused, time, "When a mirror or a cache that no job has used is [freed](disk.md)";
        spares, plain, "How many sandboxes, trees and copies of caches are [kept ready](performance.md#spares); `0` for none";
        checkpoint_every, time, "How often a running job's [checkpoint](checkpoints.md) is taken";
        grace, time, "The time between TERM and KILL";
    }
    "Idle machines" {
        when, plain, "`idle` makes the node work only [while its owner doesn't](idle.md)";
        idle_after, time, "How long there must have been no input";
        idle_hours, unset("all"), "The only hours in which it counts as idle, as in `[\"Mon-Fri 19:00-08:00\", \"Sat-Sun\"]`";
        idle_on_battery, plain, "Whether it can count as idle on battery power";
        idle_probe, unset(""), "A [command](idle.md#your-own-probe) that says whether the owner is there";
        idle_move_after, time, "How long it is in use before its paused jobs move";
        keep_awake, unset("`true` with `when = \"idle\"`"), "Whether it keeps the machine from idle sleep while it works";
    }
}
