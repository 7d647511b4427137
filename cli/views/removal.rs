//! What has been erased, and what stays.

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use muster_common::json;
use muster_proto::v1::Removal;

pub(crate) fn report(context: &Context, removal: &Removal) -> Result<u8> {
    if context.json {
        output::json(&json::Removal::value(removal))?;
    } else {
        removal.notes.iter().for_each(|note| output::say(note));
    }
    Ok(0)
}
