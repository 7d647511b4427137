//! What a node does for itself with no person's login: checking, leaving, and living in a container.

use crate::lab::components::output_of;
use crate::lab::release::PROJECT;
use crate::lab::{
    Blocked, Kind, Lab, assert_has, components, entries, grpc, sleepers, text, unique_sleep, until,
};
use muster_common::base::home::Daemon;
use muster_proto::v1::fleet_client::FleetClient;
use muster_proto::v1::node_link_client::NodeLinkClient;
use muster_proto::v1::node_message::Message;
use muster_proto::v1::{self as proto};
use serde_json::json;
use tokio_stream::StreamExt;
use tonic::Code;

const WAIT_FOR_GO: &str = "echo begun; until [ -e go ]; do sleep 0.05; done";

on_both_executors!(a_node_checks_itself_with_a_real_job_even_when_full_and_drained);

fn a_node_checks_itself_with_a_real_job_even_when_full_and_drained(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "1"]);
    let busy = repo.detach(&[], WAIT_FOR_GO);
    hub.await_log(&busy, "begun");
    hub.ok(&["node", "drain", "worker"]);

    let checked = node.json(&["node", "check", "curl"]);
    assert_has(text(&checked["programs"]["curl"]), "/bin/curl");
    let job = hub.json(&["show", text(&checked["job"])]);
    assert_eq!(
        [&job["state"], &job["submitter"], &job["posture"]],
        ["succeeded", "node.worker", kind.posture()]
    );

    // `cd` is the shell's own, and no program.
    let lacking =
        node.muster(&["node", "check", "curl", "absent-tool", "cd"]).exits(1).says("lack absent-tool, cd;");
    assert_has(&lacking.stdout, "/bin/curl");
    node.let_go(&busy);
    hub.await_job(&busy, "succeeded");
    assert_eq!(hub.json(&["node", "show", "worker"])["used"]["slots"], 0);
}

#[test]
fn a_node_with_no_sandbox_checks_itself_though_only_its_owner_may_run_there() {
    let lab = Lab::new();
    let (hub, mut node) = (lab.hub(), lab.machine("plain"));
    node.blocked = Some(Blocked::UserNamespaces);
    node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", "plain", "--owner", "somebody"]);
    node.muster(&["node", "check", "--wait", "1ms"]).exits(125).says("its daemon is not running");
    node.start_node(&["--executor", "host"]);
    assert_has(&node.ok(&["node", "check", "sh"]), "it has no sandbox");
    // The same job is refused to a person.
    let check = text(&hub.json(&["jobs"])[0]["id"]).to_owned();
    hub.muster(&["retry", &check]).exits(125).says("run unconfined");
}

#[test]
fn a_check_takes_only_names_and_a_node_sees_only_itself() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (node, _other) = (lab.joined(&hub, "worker"), lab.joined(&hub, "other"));
    node.muster(&["node", "check", "/usr/bin/gh"]).exits(2).says("not a program's name");
    grpc::block_on(async {
        let mut fleet = FleetClient::new(grpc::channel(&grpc::identity(&node)));
        let check = |tool: &str| proto::CheckSelfRequest { tools: vec![tool.to_owned()] };
        assert_eq!(grpc::code(fleet.check_self(check("gh --version")).await), Code::InvalidArgument);
        assert_eq!(grpc::code(fleet.check_self(check("gh")).await), Code::FailedPrecondition);
        let mut answers = Vec::new();
        for _ in 0..30 {
            answers.push(grpc::code(fleet.check_self(check("gh")).await));
        }
        assert!(answers.contains(&Code::ResourceExhausted), "{answers:?}");
        for (name, answer) in [("worker", Code::Ok), ("other", Code::PermissionDenied)] {
            assert_eq!(
                grpc::code(fleet.get_node(proto::NodeRequest { name: name.to_owned() }).await),
                answer
            );
        }
        let mut as_admin = FleetClient::new(grpc::channel(&grpc::login(&hub)));
        assert_eq!(grpc::code(as_admin.leave(proto::LeaveRequest::default()).await), Code::PermissionDenied);
    });
    assert_eq!(hub.json(&["jobs"]), json!([]));
}

#[test]
fn a_node_leaves_once_its_jobs_are_delivered_and_can_join_again() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let token = hub.token(&["--role", "node"]);
    assert_has(&node.ok(&["node", "join", &token, "--if-needed"]), "joined as worker already");
    let other_hub = lab.machine("other-hub");
    other_hub.start_hub();
    node.muster(&["node", "join", &other_hub.token(&["--role", "node"]), "--if-needed"])
        .exits(125)
        .says("of another hub");
    node.muster(&["node", "join", &token, "--if-needed", "--owner", "other"])
        .exits(125)
        .says("another name, owner");

    let id = repo.detach(&[], WAIT_FOR_GO);
    hub.await_log(&id, "begun");
    let leaving = node.begin(&["node", "leave"]);
    leaving.await_output(&format!("waits for {id}"));
    hub.await_node("worker", "draining");
    node.let_go(&id);
    assert_has(&leaving.finish().exits(0).stdout, "worker has left");
    assert!(hub.await_job(&id, "succeeded")["result_commit"].is_string());
    assert_eq!(hub.json(&["node", "show", "worker"])["state"], "revoked");
    assert_eq!(node.home().running(Daemon::Node), None);
    assert_eq!(entries(&node.state.join("node/mirrors")).len(), 0);
    node.muster(&["node", "leave"]).exits(125).says("holds no node");

    node.ok(&["node", "join", &token, "--name", "worker"]);
    node.start_node(&kind.flags());
    repo.job(&[], "true");
}

#[test]
fn only_force_leaves_without_the_jobs_or_without_the_hub() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let id = repo.detach(&[], &format!("echo work > file; {WAIT_FOR_GO}"));
    hub.await_log(&id, "begun");
    node.kill(Daemon::Node);
    node.muster(&["node", "leave"]).exits(125).says(&format!("has yet to deliver {id}"));
    hub.await_node("worker", "offline");
    node.start_node(&kind.flags());
    hub.await_node("worker", "draining");
    let left = node.json(&["node", "leave", "--force"]);
    assert_eq!(entries(text(&left["kept"][0]).as_ref()).len(), 1, "{left}");
    hub.await_job(&id, "lost");

    let (stranded, seconds) = (lab.node(&hub, "stranded", kind, &[]), unique_sleep());
    let id = repo.detach(&[], &format!("echo work > file; sleep {seconds}"));
    until("it has begun", || sleepers(&seconds) == 1);
    hub.kill(Daemon::Hub);
    stranded.muster(&["node", "leave"]).exits(125).says("has not left");
    stranded.muster(&["node", "leave", "--force"]).exits(0).says("muster node revoke stranded");
    assert!(!stranded.state.join("node/identity.json").exists());
    assert_eq!(sleepers(&seconds), 0);
    let kept = entries(&stranded.state.join("node/kept"));
    assert_has(&kept[0].to_string_lossy(), &id);
    assert_eq!(std::fs::read(kept[0].join("tree/file")).unwrap(), b"work\n");
}

#[test]
fn the_hub_shows_which_nodes_run_another_version() {
    let lab = Lab::new();
    let hub = lab.hub();
    for (name, version) in [("old", "0.0.1"), ("same", muster_common::VERSION)] {
        let (node, offered) =
            (lab.joined(&hub, name), Some(proto::Resources { slots: 1, ..Default::default() }));
        let hello = proto::Hello {
            protocol: muster_common::LINK_PROTOCOL,
            version: version.to_owned(),
            offered,
            ..Default::default()
        };
        let hello = tokio_stream::once(proto::NodeMessage { message: Some(Message::Hello(hello)) });
        grpc::block_on(async {
            let mut link = NodeLinkClient::new(grpc::channel(&grpc::identity(&node)));
            let _open = link.link(hello.chain(tokio_stream::pending())).await.unwrap();
            until("the hub has its version", || hub.json(&["node", "show", name])["version"] == version);
        });
    }
    let nodes = hub.json(&["nodes"]);
    assert_eq!([&nodes[0]["version_drift"], &nodes[1]["version_drift"]], [true, false]);
    assert_has(&hub.ok(&["nodes"]), &format!("0.0.1 (hub: {})", muster_common::VERSION));
    assert_has(&hub.ok(&["status"]), "1 node on 0.0.1");
    assert_eq!(hub.json(&["status"])["version_drift"], json!({"0.0.1": 1}));
    hub.ok(&["node", "revoke", "old"]);
    assert_eq!(hub.json(&["status"])["version_drift"], json!({}));
}

/// An image that `deploy/container/Dockerfile` made. Dropping it removes it, and its containers.
struct NodeImage(String);

impl NodeImage {
    /// The base is the tests' image, with what Debian's has beyond that.
    fn build(lab: &Lab, tools: &str) -> Self {
        let image = Self(format!("muster-test-node:{}", muster_common::base::ids::random_id()));
        lab.machine("builder").shell(&format!(
            "mkdir -p base/etc/ssl/certs deploy; cp -r {PROJECT}/deploy/container deploy; strip -o muster {}
             cp /etc/ssl/certs/ca-certificates.crt base/etc/ssl/certs
             ldd muster | grep -o '/[^ ]*' | xargs cp --parents --dereference -t base
             printf 'FROM {tools}\\nLABEL muster-test=node\\nCOPY . /\\n' > base/Dockerfile
             docker build --quiet --tag {name}-base base
             docker build --quiet --network none --tag {name} --build-arg BASE={name}-base -f deploy/container/Dockerfile .",
            env!("CARGO_BIN_EXE_muster"),
            name = image.0
        ));
        image
    }
}

impl Drop for NodeImage {
    fn drop(&mut self) {
        let script = r#"docker ps -aq --filter label=muster-test=node --filter "ancestor=$1" | xargs -r docker rm -f
            docker image rm "$1" "$1-base""#;
        let _ = output_of("sh", &["-c", script, "sh", &self.0]);
    }
}

#[test]
fn a_node_in_a_container_runs_jobs_on_a_mounted_socket_and_down_finds_its_real_process() {
    let (tools, (), lab) = (need!(components::image()), need!(components::root()), Lab::new());
    let (hub, node, image) = (lab.hub(), lab.machine("node"), NodeImage::build(&lab, tools));
    std::fs::write(node.folder.join("token"), hub.token(&["--role", "node", "--name", "boxed"])).unwrap();
    let start = |home_inside: &str| {
        node.shell(&format!(
            "socket=${{DOCKER_HOST:-/var/run/docker.sock}}; mkdir -p $MUSTER_HOME
             docker run --detach --init --cap-add DAC_READ_SEARCH --network host --volume ${{socket#unix://}}:/var/run/docker.sock \
               --volume $PWD/token:/run/secrets/token:ro --volume $MUSTER_HOME:{home_inside} \
               --env MUSTER_HOME={home_inside} {} --image {tools}",
            image.0
        ))
    };
    start(&lab.path("elsewhere").display().to_string());
    assert_has(text(&hub.await_node("boxed", "quarantined")["reason"]), "MUSTER_HOME at the same path");

    // The container's own number for the daemon means another process out here.
    let pid = node.home().running(Daemon::Node).unwrap();
    assert_has(&std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap(), "muster\0node\0serve");
    node.muster(&["down"]).exits(0).says("stopped the node");
    hub.await_node("boxed", "offline");

    start("$MUSTER_HOME");
    assert_eq!(hub.await_node("boxed", "ready")["posture"], "linux_docker_landlock");
    let job = crate::lab::Repo::new(&hub, "repo").job(&[], "echo $FROM_IMAGE > made");
    assert_has(&hub.ok(&["diff", text(&job["id"])]), "+yes");

    let from_another_container = format!(
        "docker run --rm --volume $MUSTER_HOME:/var/lib/muster-container --entrypoint muster {} down",
        image.0
    );
    assert_has(&node.shell(&format!("! {from_another_container} 2>&1")), "runs outside this container");
}
