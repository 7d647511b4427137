//! The JSON that the command line and the JSON API share. Its field names are a contract, and the OpenAPI document is
//! made from these types.

mod admin;
mod automation;
pub mod events;
mod fleet;
mod inbox;
mod job;
mod log;
mod usage;

pub use admin::*;
pub use automation::*;
pub use fleet::*;
pub use inbox::*;
pub use job::*;
pub use log::{LogEntries, LogEntry};
pub use usage::Usage;

use jiff::Timestamp;

pub fn time(milliseconds: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(milliseconds).ok()
}

fn at(milliseconds: i64) -> Timestamp {
    time(milliseconds).unwrap_or_default()
}

fn text(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

/// Declares a struct of the JSON, and how it is made. A field without `=` is a copy of the first argument's own.
macro_rules! json_struct {
    (@value $from:ident $field:ident) => { $from.$field.clone() };
    (@value $from:ident $field:ident $value:expr) => { $value };
    ($(#[$meta:meta])* $name:ident($from:ident: $source:ty $(, $more:ident: $kind:ty)*) {
        $($(#[$field_meta:meta])* $field:ident: $type:ty $(= $value:expr)?,)+
    }) => {
        #[derive(serde::Serialize, schemars::JsonSchema)]
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }

        impl $name {
            pub fn of($from: $source $(, $more: $kind)*) -> Self {
                Self { $($field: $crate::json::json_struct!(@value $from $field $($value)?),)+ }
            }

            pub fn value($from: $source $(, $more: $kind)*) -> serde_json::Value {
                serde_json::json!(Self::of($from $(, $more)*))
            }
        }
    };
}
use json_struct;
