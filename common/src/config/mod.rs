//! What people write: settings and job files.

pub mod job_file;
pub mod settings;
