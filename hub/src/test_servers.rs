//! The PostgreSQL and S3 servers that `tests/servers` starts.

use muster_common::base::ids::random_id;
use object_store::aws::AmazonS3Builder;
use std::io::Write;

fn variable(name: &str) -> Option<String> {
    let found = std::env::var(name).ok();
    if found.is_none() {
        assert!(
            std::env::var("CI").as_deref() != Ok("true") || cfg!(target_os = "macos"),
            "{name} is not set; tests/run starts that server"
        );
        let _ =
            writeln!(std::io::stderr(), "SKIPPED in part: {name} is not set; tests/run starts that server");
    }
    found
}

/// The URL of an empty database.
pub(crate) async fn postgres_url() -> Option<String> {
    let (server, name) = (variable("TEST_POSTGRES")?, format!("test_{}", random_id()));
    let (client, connection) =
        tokio_postgres::connect(&format!("{server}/postgres"), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    Some(format!("{server}/{name}"))
}

/// An empty prefix, and the way to it.
pub(crate) fn s3() -> Option<(String, AmazonS3Builder)> {
    let builder = AmazonS3Builder::new().with_endpoint(variable("TEST_S3")?).with_allow_http(true);
    Some((
        format!("s3://muster/{}", random_id()),
        builder.with_access_key_id("test").with_secret_access_key("test-secret"),
    ))
}
