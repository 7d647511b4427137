//! What people write: settings and job files.

pub mod compose;
pub mod devcontainer;
pub mod job_file;
pub mod repository_files;
pub mod settings;
