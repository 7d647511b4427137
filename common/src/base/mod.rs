//! Ids, text, files and keys, with no knowledge of jobs or nodes.

pub mod backoff;
pub mod blocking;
pub mod cron;
pub mod disk;
pub mod error;
pub mod files;
pub mod home;
pub mod ids;
pub mod keyed_lock;
pub mod keys;
pub mod sealing;
pub mod sensitive;
pub mod text;
pub mod user_text;
pub mod warning;
pub mod wire;
pub mod wording;

/// For serde's `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
