//! The fleet's status in JSON.

use crate::client::Client;
use muster_common::json;
use muster_proto::v1::GetStatusResponse;
use serde_json::{Value, json};

/// It adds to the API's JSON what only the command line knows or needs.
pub(crate) fn to_json(client: &Client, status: &GetStatusResponse) -> Value {
    let mut fields = json::Status::value(status);
    fields["hub"]["address"] = json!(client.login.hub.addresses.first());
    fields["console"] = json!({"url": status.console_url});
    fields
}
