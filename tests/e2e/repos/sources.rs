//! Getting a commit from a checkout or a URL to a node.

use crate::fakes::http;
use crate::lab::{Kind, Lab, Machine, Repo, files_under, text};
use serde_json::json;

fn packs(machine: &Machine, folder: &str) -> Vec<u64> {
    let files = files_under(&machine.state.join(folder)).into_iter();
    let files = files.filter(|file| {
        folder.starts_with("hub") || file.extension().is_some_and(|extension| extension == "pack")
    });
    let mut sizes: Vec<_> = files.map(|file| file.metadata().unwrap().len()).collect();
    sizes.sort();
    sizes
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn only_the_objects_that_the_other_side_lacks_are_sent() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "16"]);
    let large = repo.commit("head -c 6000000 /dev/urandom > large");
    let runs = [(); 16].map(|()| repo.begin(&["run", "--", "test", "-s", "large"]));
    runs.into_iter().for_each(|run| drop(run.finish().exits(0)));
    let counts = || {
        [packs(&hub, "hub/blobs/packs"), packs(&node, "node/mirrors")]
            .map(|sizes| (sizes.len(), sizes.iter().filter(|size| **size > 50_000).count()))
    };
    assert_eq!(counts(), [(1, 1); 2], "sixteen jobs at once make one pack");

    repo.job(&["--ref", "HEAD~1"], "test ! -e large");
    assert_eq!(counts(), [(1, 1); 2], "an ancestor needs nothing");
    repo.shell("for n in $(seq 80); do git commit -q --allow-empty -m $n; done");
    repo.job(&[], "true");
    assert_eq!(counts(), [(2, 1); 2]);

    // A second clone has never seen the hub's newest commits, and must still find what they share.
    let other = Repo::made_by(
        &hub,
        "other",
        &format!("git init -q other; cd other; git fetch -q ../repo trunk; git checkout -q {large}"),
    );
    other.commit("echo diverged > a.txt");
    let job = other.job(&[], "echo change > a.txt");
    assert_eq!(counts(), [(4, 1), (3, 1)], "the result is small, and stays out of the mirror");
    let size_of_objects = || other.shell("du -sk .git/objects | cut -f1").parse::<u64>().unwrap();
    let before = size_of_objects();
    assert_eq!(other.changes(&job), ["M a.txt"]);
    assert!(size_of_objects() - before < 100);
}

#[test]
fn dirty_takes_uncommitted_changes_and_keeps_them_from_other_jobs() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (_, _, repo) = lab.fleet(kind, &[]);
    let head = repo.shell("echo edited > a.txt; echo new > new.txt; git rm -q docs/b.txt; mkdir build; echo x > build/x; git rev-parse HEAD");
    let before = repo.fingerprint();
    let script = "test $(cat a.txt new.txt | tr -d '\\n') = editednew; test ! -e docs; test ! -e build; test -z \"$(git status -s)\"; echo more >> new.txt";
    let job = repo.job(&["--dirty"], script);
    assert_eq!(repo.fingerprint(), before);
    assert_eq!(repo.changes(&job), ["M new.txt"]);
    assert_eq!(repo.shell(&format!("git rev-parse {}^", text(&job["base_commit"]))), head);

    let look = format!("cat a.txt; git cat-file -e {} 2>/dev/null || echo hidden", text(&job["base_commit"]));
    assert_eq!(repo.run(&[], &look).exits(0).says("--dirty includes them").stdout, "one\nhidden\n");
    assert_eq!(repo.json(&["retry", text(&job["id"])])["base_commit"], job["base_commit"]);
}

#[test]
fn every_kind_of_checkout_works_and_is_left_as_it_was() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, origin) = lab.fleet(kind, &[]);
    origin.commit("echo 2 > a.txt");
    origin.commit("echo 3 > a.txt");
    let same_remote = "git remote set-url origin https://bot:hunter2@example.com/team/app.git";
    let mut sources = vec![
        (
            "shallow",
            format!("git clone -q --depth 1 file://$PWD/repo shallow; cd shallow; {same_remote}"),
            "1",
        ),
        ("full", format!("git clone -q repo full; cd full; {same_remote}"), "3"),
        ("linked", "git -C repo worktree add -q --detach ../linked".to_owned(), "3"),
        ("bare", "git clone -q --bare repo bare".to_owned(), "3"),
        ("repo/docs", "true".to_owned(), "3"),
    ];
    if hub.shell("git init -q --ref-format=reftable probe 2>/dev/null && echo yes || true") == "yes" {
        sources.push(("reftable", "git clone -q --ref-format=reftable repo reftable".to_owned(), "3"));
    }
    for (name, script, commits) in sources {
        let repo = Repo::made_by(&hub, name, &script);
        let before = repo.fingerprint();
        let job = repo
            .job(&[], &format!("git fsck; test $(git rev-list --count HEAD) = {commits}; echo 4 >> a.txt"));
        assert_eq!(repo.fingerprint(), before, "{name}");
        assert_eq!(repo.file(&job, "a.txt"), "3\n4", "{name}");
    }
    assert_eq!(crate::lab::files_containing(&hub.state, b"hunter2").len(), 0);
    assert_eq!(
        hub.ok(&["run", "--repo", origin.folder.to_str().unwrap(), "--ref", "trunk~1", "--", "cat", "a.txt"]),
        "2"
    );
}

#[test]
fn the_pinned_commit_runs_even_if_its_branch_is_rewritten_meanwhile() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    hub.ok(&["node", "drain", "worker"]);
    let pinned = repo.commit("echo pinned > a.txt");
    let id = repo.detach(&["--ref", "trunk"], "cp a.txt seen");
    repo.shell("git reset -q --hard HEAD~1; git reflog expire --expire=now --all; rm -f .git/ORIG_HEAD; git gc -q --prune=now");
    hub.ok(&["node", "resume", "worker"]);
    let job = hub.await_job(&id, "succeeded");
    assert_eq!((&job["base_commit"], repo.file(&job, "seen").as_str()), (&json!(pinned), "pinned"));
}

#[test]
fn the_hub_reaches_no_private_address_that_an_admin_has_not_named() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, remotes) = crate::fakes::remotes::hub_with_remotes(&lab, kind);
    let (person, inside) =
        (lab.person(&hub, "dev", "submitter"), std::net::TcpListener::bind("127.0.0.2:0").unwrap());
    let (address, origin) = (inside.local_addr().unwrap(), Repo::new(&hub, "app"));
    let as_number = format!("https://2130706434:{}/app.git", address.port());
    for url in [format!("https://{address}/app.git"), format!("ssh://git@{address}/app.git"), as_number] {
        person.run(&["--repo", &url], "true").exits(125).says("is a private address");
    }
    origin.shell(&format!(
        "git config -f .gitmodules submodule.lib.path lib; git config -f .gitmodules submodule.lib.url https://{address}/lib.git
        git add .gitmodules; git update-index --add --cacheinfo 160000,{},lib; git commit -qm lure; git update-server-info",
        "1".repeat(40)
    ));
    person.run(&["--repo", &format!("{remotes}/app.git")], "true").exits(125).says("is a private address");
    inside.set_nonblocking(true).unwrap();
    assert!(inside.accept().is_err(), "the hub connected");
}

#[test]
fn a_node_that_is_killed_in_mid_fetch_leaves_nothing_in_the_way() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "4"]);
    repo.commit("head -c 3000000 /dev/urandom > large");
    hub.ok(&["node", "drain", "worker"]);
    let ids = [(); 4].map(|()| repo.detach(&[], "test $(wc -c < large) = 3000000; git fsck"));
    // The hub reads the pack from a pipe, which gives it a part and then stalls.
    let (blob, aside) = (files_under(&hub.state.join("hub/blobs/packs")).remove(0), lab.path("pack"));
    hub.shell(&format!("mv {0} {1}; mkfifo {0}", blob.display(), aside.display()));
    hub.ok(&["node", "resume", "worker"]);
    let mut pipe = std::fs::File::options().read(true).write(true).open(&blob).unwrap();
    let start = std::fs::read(&aside).unwrap()[..60_000].to_vec();
    std::io::Write::write_all(&mut pipe, &start).unwrap();
    let is_begun = |file: &std::path::PathBuf| file.metadata().is_ok_and(|found| found.len() == 60_000);
    crate::lab::until("a part has arrived", || {
        files_under(&node.state.join("node/scratch")).iter().any(is_begun)
    });
    node.kill(muster_common::base::home::Daemon::Node);
    std::fs::rename(aside, blob).unwrap();
    drop(pipe);

    node.start_node(&[&kind.flags()[..], &["--slots", "4"]].concat());
    ids.iter().for_each(|id| drop(hub.muster(&["wait", id]).exits(0)));
    assert_eq!(packs(&node, "node/mirrors").len(), 1);
    node.await_clean();
}

#[test]
fn a_remote_that_only_ssh_config_can_reach_works_and_nothing_prompts() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, _) = lab.fleet(kind, &[]);
    // Stands in for ssh: it knows one alias, and for any other host asks at the terminal.
    let ssh = "#!/bin/sh\ncase $1 in alias) cd; exec sh -c \"$2\" ;; esac\nread password < /dev/tty || echo no terminal >&2\nexit 255\n";
    std::fs::write(hub.user_home.join("transport"), ssh).unwrap();
    hub.shell("chmod +x transport; git config --global core.sshCommand $PWD/transport; git config --global ssh.variant simple");
    assert_eq!(hub.run(&["--repo", "alias:repo"], "cat a.txt").exits(0).stdout, "one\n");
    hub.run(&["--repo", "other:repo"], "true").exits(125).says("no terminal");
}

#[test]
fn the_hub_fetches_a_url_and_lends_its_credentials_only_to_admins() {
    let (kind, lab, tls) = (need!(Kind::host()), Lab::new(), http::Tls::new());
    std::fs::write(lab.path("authority.pem"), &tls.authority_pem).unwrap();
    let hub = lab.machine("hub").with_env("GIT_SSL_CAINFO", lab.path("authority.pem").to_str().unwrap());
    hub.start_hub();
    lab.node(&hub, "worker", kind, &[]);
    let origin = Repo::new(&hub, "origin");
    let first = origin.shell("git tag -am one v1; git rev-parse HEAD");
    origin.commit("echo newest > a.txt");
    origin.shell("git update-server-info");
    let git_folder = origin.folder.join(".git");
    let port =
        http::serve(Some(&tls), move |request, mut out| match request.path()[1..].split_once('/').unwrap() {
            ("private.git", _) if request.header("authorization") != Some("Basic Ym90Omh1bnRlcjI=") => {
                http::respond(&mut out, "401 Unauthorized", &["WWW-Authenticate: Basic"], b"");
            }
            (_, path) => http::send_file(&mut out, &git_folder, path),
        });
    hub.shell("echo machine 127.0.0.1 login bot password hunter2 > .netrc; git config --global url.$PWD/.insteadOf git@forge.invalid:");
    let [public, private] = ["public", "private"].map(|name| format!("https://127.0.0.1:{port}/{name}.git"));

    let person = lab.person(&hub, "dev", "submitter");
    let cat = |machine: &Machine, url: &str, flags: &[&str]| {
        machine.run(&[&["--repo", url], flags].concat(), "cat a.txt")
    };
    hub.ok(&["policy", "group", "remotes", &format!("127.0.0.1:{port}")]);
    assert_eq!(cat(&person, &public, &[]).exits(0).stdout, "newest\n");
    for reference in ["v1", &first[..8], "trunk~1"] {
        assert_eq!(cat(&person, &public, &["--ref", reference]).exits(0).stdout, "one\n");
    }
    cat(&person, &public, &["--ref", "absent"]).exits(125).says("no branch, tag or commit `absent`");
    assert_eq!(cat(&hub, &private, &[]).exits(0).stdout, "newest\n");
    assert_eq!(cat(&hub, "git@forge.invalid:origin", &[]).exits(0).stdout, "newest\n");
    cat(&person, &private, &[]).exits(125).says("own credentials only where an admin");
    cat(&person, "git://127.0.0.1:1/x", &[]).exits(2).says("only https and ssh");

    let job = person.job(&["--repo", &public], "echo x > new");
    assert_eq!(Repo::made_by(&person, "empty", "git init -q empty").changes(&job), ["A new"]);
}
