//! Generates the gRPC code with protox, so that a build needs no `protoc`.

use prost::Message;
use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const FILES: &[&str] = &[
    "access",
    "audit",
    "automation",
    "console",
    "context",
    "events",
    "fleet",
    "inbox",
    "integrations",
    "jobs",
    "node_link",
    "policy",
    "publishing",
    "repositories",
    "schedules",
    "shell",
    "upkeep",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=muster");
    let descriptors = protox::compile(FILES.iter().map(|name| format!("muster/v1/{name}.proto")), ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    // A log's bytes are shared between the buffers that they pass through, and not copied.
    (tonic_prost_build::configure().build_transport(false).btree_map("."))
        .codec_path("crate::codec::Codec")
        .bytes(".muster.v1.AppendLogRequest.frames")
        .bytes(".muster.v1.LogFrame.data")
        .compile_fds(descriptors)?;
    Ok(())
}
