//! What only the docker executor does: images, limits and the container's own settings.

use crate::fakes::http;
use crate::lab::components::{self, output_of};
use crate::lab::{Kind, Lab, assert_has, grpc, text};
use muster_common::base::keys::sha256_hex;
use muster_common::job::log::LogStream;
use muster_proto::v1::ReadLogRequest;
use muster_proto::v1::jobs_client::JobsClient;
use serde_json::{Value, json};
use tokio_stream::StreamExt;

#[test]
fn a_container_is_locked_down_and_runs_its_image_by_digest() {
    let image = need!(components::image());
    let lab = Lab::new();
    let (hub, node, _) = lab.fleet(Kind::Docker(image), &[]);
    let id = hub.detach(
        &["--no-repo", "--cpus", "0.5", "--memory", "64MiB", "--env", "GIVEN=value"],
        "echo ready; sleep 300",
    );
    hub.await_log(&id, "ready");
    let inspected: Value =
        serde_json::from_str(&output_of("docker", &["inspect", &node.containers()[0]]).unwrap()).unwrap();
    let (config, host) = (&inspected[0]["Config"], &inspected[0]["HostConfig"]);
    assert_eq!(
        config["Image"],
        output_of("docker", &["image", "inspect", "--format", "{{.Id}}", image]).unwrap()
    );
    assert!(!text(&config["User"]).starts_with("0:") && !inspected.to_string().contains("GIVEN"));
    let expected = json!({
        "CapDrop": ["ALL"], "SecurityOpt": ["no-new-privileges"], "ReadonlyRootfs": true, "NetworkMode": "none",
        "Privileged": false, "NanoCpus": 500_000_000, "Memory": 64 << 20, "PidsLimit": 4096,
    });
    expected.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&host[name], value, "{name}"));
}

#[test]
fn limits_hold_and_running_out_of_memory_is_told_apart() {
    let kind = need!(Kind::docker());
    let lab = Lab::new();
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker");
    node.configure("max_processes = 100");
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");

    let hog = "echo begun; x=0123456789; while :; do x=$x$x; done";
    assert_eq!(
        hub.run(&["--no-repo", "--memory", "32MiB"], hog).exits(137).says("ran out of memory").stdout,
        "begun\n"
    );
    let too_many = hub.run(&["--no-repo"], "for n in $(seq 200); do sleep 60 & done");
    assert!(too_many.says("can't fork").code != 0);
    let orphans =
        "for n in $(seq 500); do (true &) || exit 1; [ $((n % 25)) != 0 ] || sleep 0.05; done; echo reaped";
    assert_eq!(hub.run(&["--no-repo"], orphans).exits(0).stdout, "reaped\n");
}

#[test]
fn an_image_with_no_shell_and_no_libc_attests_and_runs_a_job() {
    let empty: &'static str = format!("{}-empty", need!(components::image())).leak();
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(Kind::Docker(empty), &[]);
    assert_eq!(repo.ok(&["run", "--", "echo", "hello"]), "hello");
    repo.run(&[], "true").exits(127).says("`sh`: command not found");
}

/// Serves one image, `tiny:latest`, whose only file is busybox as `/bin/echo`.
fn registry(lab: &Lab) -> u16 {
    let layer_file = lab.path("layer.tar");
    lab.machine("builder").shell(&format!(
        "mkdir bin; cp $(command -v busybox) bin/echo; tar --mode=755 -cf {} bin",
        layer_file.display()
    ));
    let layer = std::fs::read(layer_file).unwrap();
    let digest = |bytes: &[u8]| format!("sha256:{}", sha256_hex(bytes));
    let architecture = std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
    let config = json!({"architecture": architecture, "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]}});
    let config = config.to_string().into_bytes();
    let part = |kind: &str, bytes: &[u8]| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "size": bytes.len(), "digest": digest(bytes)});
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": part("config.v1+json", &config), "layers": [part("layer.v1.tar", &layer)]});
    let manifest = manifest.to_string().into_bytes();
    http::serve(None, move |request, mut out| match request.path().split('/').collect::<Vec<_>>()[2..] {
        [""] => http::respond(&mut out, "200 OK", &[], b"{}"),
        ["tiny", "manifests", _] => {
            let headers = [
                &format!("Content-Type: {media_type}")[..],
                &format!("Docker-Content-Digest: {}", digest(&manifest)),
            ];
            http::respond(&mut out, "200 OK", &headers, &manifest);
        }
        ["tiny", "blobs", wanted] => {
            http::respond(&mut out, "200 OK", &[], if wanted == digest(&config) { &config } else { &layer })
        }
        _ => http::respond(
            &mut out,
            "404 Not Found",
            &[],
            br#"{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}"#,
        ),
    })
}

#[test]
fn a_missing_image_is_pulled_with_progress_or_named_in_the_error() {
    let kind = need!(Kind::docker());
    let lab = Lab::new();
    let (hub, node, _) = lab.fleet(kind, &[]);
    let registry = format!("127.0.0.1:{}", registry(&lab));
    let (tiny, absent) = (format!("{registry}/tiny"), format!("{registry}/absent"));
    let ran = hub.muster(&["run", "--no-repo", "--image", &tiny, "--", "echo", "pulled"]);
    let ran = ran.exits(0);
    // A spare container holds the image until it is freed.
    crate::lab::until("the image is removed", || {
        hub.ok(&["gc"]);
        output_of("docker", &["image", "rm", &tiny]).is_ok()
    });
    assert_eq!(ran.stdout, "pulled\n");
    assert!(!ran.stderr.contains("pulling"), "a pipe gets no progress");

    let request = ReadLogRequest { id: text(&hub.json(&["jobs"])[0]["id"]).to_owned(), ..Default::default() };
    let chunks: Vec<_> = grpc::block_on(async {
        JobsClient::new(grpc::channel(&grpc::login(&hub)))
            .read_log(request)
            .await
            .unwrap()
            .into_inner()
            .collect()
            .await
    });
    let frames = chunks.into_iter().flat_map(|chunk| chunk.unwrap().frames);
    let progress: Vec<u8> =
        frames.filter(|frame| frame.stream() == LogStream::Progress).flat_map(|frame| frame.data).collect();
    assert_has(&String::from_utf8_lossy(&progress), &format!("pulling {tiny}"));

    hub.run(&["--no-repo", "--image", &absent], "true")
        .exits(125)
        .says(&format!("the image {absent} is not on this node"));
    node.await_clean();
}
