//! What `muster doctor` finds on a node: its host beside its sandbox.

use serde::{Deserialize, Serialize};

crate::string_enum! {
    pub enum Topic { Tool, Path, User, Cache, Credential, Network, Idle }
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Diagnosis {
    /// What the sandbox is. `None` if the node has none, or if it could not be surveyed.
    pub sandbox: Option<String>,
    pub rows: Vec<Row>,
    /// What keeps the node from working, or the survey from being whole.
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Row {
    pub topic: Topic,
    pub name: String,
    /// `None` where it is absent, and a list has a line for each item. For a credential this is never its value.
    pub host: Option<String>,
    pub sandbox: Option<String>,
    /// Set where the two differ.
    pub next_step: Option<String>,
}

impl Diagnosis {
    /// Each next step, with the names of the rows that it is for. Many rows share one, as credentials do.
    pub fn differences(&self) -> Vec<(&str, Vec<&str>)> {
        let mut steps: Vec<(&str, Vec<&str>)> = Vec::new();
        for (row, step) in self.rows.iter().filter_map(|row| Some((row, row.next_step.as_deref()?))) {
            match steps.iter_mut().find(|(known, _)| *known == step) {
                Some((_, names)) => names.push(&row.name),
                None => steps.push((step, vec![&row.name])),
            }
        }
        steps
    }
}
