//! The front ends: gRPC, the JSON API and the console.

pub(crate) mod console;
pub(crate) mod grpc;
pub(crate) mod rest;
