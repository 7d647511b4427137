//! A small disk for one machine's `MUSTER_HOME`.

use crate::lab::Machine;
use crate::lab::components::{output_of, root};
use std::fs::{self, File};
use std::io::Write;

/// Dropping it stops what runs on the machine, and unmounts it.
pub(crate) struct SmallDisk(Machine);

impl SmallDisk {
    pub(crate) fn under(machine: &Machine) -> Result<Self, String> {
        root()?;
        fs::create_dir_all(&machine.state).unwrap();
        // A node keeps a copy of the program.
        let size = fs::metadata(env!("CARGO_BIN_EXE_muster")).unwrap().len() + (128 << 20);
        let options = format!("size={size},mode=700");
        output_of("mount", &["-t", "tmpfs", "-o", &options, "tmpfs", machine.state.to_str().unwrap()])?;
        Ok(Self(machine.clone()))
    }

    /// Takes whatever is free.
    pub(crate) fn fill(&self) {
        let mut filler = File::options().create(true).append(true).open(self.0.state.join("filler")).unwrap();
        let (piece, mut written) = (vec![0; 1 << 20], Ok(()));
        while written.is_ok() {
            written = filler.write_all(&piece);
        }
        assert_eq!(written.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    }

    pub(crate) fn make_room(&self) {
        fs::remove_file(self.0.state.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.0.tear_down();
        let _ = output_of("umount", &["--lazy", self.0.state.to_str().unwrap()]);
    }
}
