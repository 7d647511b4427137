//! The limits that both ends of a shell keep, as `shell.proto` states them.

/// The most bytes in one message.
pub const CHUNK: usize = 32 * 1024;
/// The most messages of data that may be on their way in one direction.
pub const WINDOW: usize = 32;
/// Room for a window of data, the answers to the other side's window, and the first and last messages.
pub const QUEUE: usize = 2 * WINDOW + 4;
