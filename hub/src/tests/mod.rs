//! Tests that cross capabilities, with no other process than the servers of `tests/servers`.

mod storage;
