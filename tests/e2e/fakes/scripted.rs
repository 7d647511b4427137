//! Agents that are shell scripts, for testing what Muster does around an agent. A prompt's last line is run as
//! commands.

use crate::lab::{Kind, Lab, Machine, Repo};
use serde_json::Value;

/// `spend N` uses N tokens, at a cent each. `limit SECONDS` meets a rate limit. `$talk` holds the conversation.
/// A resumed agent runs the tree's `fix.sh` in place of the prompt, if there is one.
const SCRIPT: &str = r#"
session=$1; [ -n "$session" ] || session=s$MUSTER_JOB_ID
talk=$HOME/.scripted/$session; mkdir -p "$HOME/.scripted"; echo "turn" >> "$talk"
echo '{"type": "system", "session_id": "'$session'"}'
spend() {
  requests=$((requests + 1))
  echo '{"type": "assistant", "message": {"id": "m'$requests'", "model": "cent", "usage": {"input_tokens": 0, "output_tokens": '$1'}}}'
  echo '{"type": "user", "message": {"content": [{"type": "tool_result", "content": "done"}]}}'
}
limit() {
  echo '{"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": '$(($(date +%s) + $1))'}}'
  exit 1
}
if [ -n "$1" ] && [ -e fix.sh ]; then . ./fix.sh; else eval "$(tail -n 1)"; fi
"#;

/// The hub's settings, with `top` before the tables.
fn settings(top: &str) -> String {
    let shell = format!("program = 'sh'\narguments = ['-c', '''{SCRIPT}''', 'scripted']");
    format!(
        "{top}
[prices.cent]
input = 0
output = 10000

[agents.scripted]
{shell}
events = 'claude'
host_arguments = []
model_arguments = ['', '{{model}}']
resume_arguments = ['{{session}}']
state_folder = '.scripted'
conversation = ['{{session}}']

[agents.keyed]
{shell}
events = 'claude'
host_arguments = []
endpoint_env = {{ ENDPOINT = '{{endpoint}}' }}
keys = ['FIRST_KEY', 'SECOND_KEY', {{ name = 'LOGIN', subscription = true }}]
hosts = ['api.example.com']

[agents.mute]
program = 'sh'
arguments = ['-c', '''{SCRIPT}''', 'mute']

[agents.absent]
program = 'no-such-agent'
"
    )
}

impl Lab {
    /// Like [`Lab::fleet`], with a hub that knows these agents.
    pub(crate) fn scripted_fleet(&self, kind: Kind, top: &str, flags: &[&str]) -> (Machine, Machine, Repo) {
        let hub = self.machine("hub");
        hub.configure(&settings(top));
        hub.start_hub();
        let (node, repo) = (self.node(&hub, "worker", kind, flags), Repo::new(&hub, "repo"));
        (hub, node, repo)
    }
}

impl Machine {
    /// Submits a job for an agent, and returns its id.
    #[track_caller]
    pub(crate) fn ask(&self, agent: &str, flags: &[&str], prompt: &str) -> String {
        self.ok(&[&["run", "--detach", "--agent", agent], flags, &[prompt]].concat()).trim().to_owned()
    }

    /// The job once it has ended, which it must do in that state.
    #[track_caller]
    pub(crate) fn ended(&self, id: &str, state: &str) -> Value {
        let job = self.muster(&["wait", "--json", id]).json();
        assert_eq!(job["state"], state, "{job}\n{}", self.muster(&["logs", id]).stderr);
        job
    }
}
