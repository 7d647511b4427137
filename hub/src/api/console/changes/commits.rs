//! Each commit that an approval would push. One of them may add what a later one removes, so a sum would not do.

use super::hunks;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, rows, visible};
use maud::{Markup, html};
use muster_common::job::Job;
use muster_proto::v1::ReadDiffRequest;
use tokio_stream::StreamExt;

const MAX_BYTES: usize = 256 << 10;
const MAX_LINES: usize = 3000;

pub(in crate::api) async fn unpublished(session: &Session, job: &Job) -> Result<Markup, Problem> {
    let request = ReadDiffRequest { id: job.id.to_string(), unpublished: true, ..Default::default() };
    let (mut chunks, mut bytes) = (session.hub.jobs.read_diff(session, request).await?, Vec::new());
    while bytes.len() <= MAX_BYTES
        && let Some(chunk) = chunks.try_next().await?
    {
        bytes.extend(chunk.text);
    }
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]);
    let lines: Vec<_> = text.split_terminator('\n').collect();
    let patch = format!("{}/change.patch?of=unpublished", rows::address(job));
    Ok(html! {
        @if bytes.len() > MAX_BYTES || lines.len() > MAX_LINES {
            (view::notice("warn", Icon::Alert, html! {
                "These commits are too large to show whole, and an approval covers all of them. "
                a href=(patch) download { "Download them" } "."
            }))
        }
        (commits(&lines[..lines.len().min(MAX_LINES)]))
    })
}

/// Each part starts at a line with that prefix. No line of a message or a hunk does, since those are all indented.
fn parts<'a, 'l>(lines: &'a [&'l str], prefix: &'static str) -> impl Iterator<Item = &'a [&'l str]> {
    lines.chunk_by(move |_, next| !next.starts_with(prefix))
}

/// `lines` are as `git log --patch` prints them.
fn commits(lines: &[&str]) -> Markup {
    html! {
        @for commit in parts(lines, "commit ") {
            @let mut pieces = parts(commit, "diff --git ");
            section.commit {
                pre.card.body { (visible(pieces.next().unwrap_or_default().join("\n").trim_end())) }
                @for piece in pieces { (file(piece)) }
            }
        }
    }
}

fn file(lines: &[&str]) -> Markup {
    let (head, hunks) =
        lines.split_at(lines.iter().position(|line| line.starts_with("@@")).unwrap_or(lines.len()));
    let names = head[0].trim_start_matches("diff --git ");
    // Both names are the same, since no rename is looked for.
    let path = names.get(names.len() / 2..).and_then(|name| name.strip_prefix(" b/")).unwrap_or(names);
    let remarks = head[1..]
        .iter()
        .filter(|line| !["index ", "--- ", "+++ "].iter().any(|start| line.starts_with(start)));
    html! {
        details.file open {
            summary { (view::code(path)) @for remark in remarks { span.hint { (view::text(remark)) } } }
            (hunks::table(path, hunks, 0..hunks.len()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_or_file_can_pass_for_another_commit() {
        let log = "commit 1\nAuthor: A\n\n    commit 9\n    diff --git a/x b/x\n\n\
            diff --git a/a b/c b/a b/c\nnew file mode 100755\nindex 0..1\n--- /dev/null\n+++ b/a b/c\n@@ -0,0 +1 @@\n+commit 8\n\
            commit 2\nAuthor: A\n\n    <b>\n";
        let shown = commits(&log.lines().collect::<Vec<_>>()).0;
        assert_eq!(
            [shown.matches("class=\"commit\"").count(), shown.matches("class=\"file\"").count()],
            [2, 1]
        );
        for part in
            ["<code>a b/c</code>", "new file mode 100755", "\">commit <span class=\"number\">8<", "&lt;b&gt;"]
        {
            assert!(shown.contains(part), "{part}: {shown}");
        }
    }
}
