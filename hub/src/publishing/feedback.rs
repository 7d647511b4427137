//! What reviewers and a forge's CI have said about a pull request, as a prompt.

use crate::repos::Destination;
use crate::repos::forge::{FailedStatus, Pull, Thread};
use muster_common::Error;
use muster_common::base::keys;
use muster_common::base::text::{count, one_line, plain_lines, shorten};
use std::collections::{HashMap, HashSet};

const MAX_COMMENT: usize = 4000;
/// In bytes. Some agents take their prompt as an argument, which Linux holds to 128 KiB.
const MAX_FEEDBACK: usize = 60_000;

#[derive(Default)]
pub(super) struct Feedback {
    items: Vec<String>,
    /// Of the remarks among the items.
    pub digests: Vec<String>,
    /// Comments by people who cannot write to the repository.
    pub strangers: usize,
    without_room: usize,
}

fn indented(text: &str) -> String {
    let text = plain_lines(&shorten(text.trim(), MAX_COMMENT).replace('\t', "    "));
    text.lines().map(|line| format!("    {line}\n")).collect()
}

impl Feedback {
    /// `answered` has the digests of the remarks that earlier jobs were given.
    pub(super) async fn read(
        destination: &Destination,
        pull: &Pull,
        answered: &HashSet<&String>,
    ) -> Result<Self, Error> {
        let (forge, route) = (&destination.connection.forge, &destination.route);
        let (mut feedback, mut can_write) = (Self::default(), HashMap::new());
        for Thread { remark_id, path, line, comments } in forge.threads(route, pull.number).await? {
            let mut said = String::new();
            for comment in comments.into_iter().filter(|comment| !comment.text.trim().is_empty()) {
                if let Some(author) =
                    comment.author.as_ref().filter(|author| !can_write.contains_key(*author))
                {
                    can_write.insert(author.clone(), forge.can_write(route, pull.number, author).await?);
                }
                match comment.author.filter(|author| can_write.get(author) == Some(&true)) {
                    Some(author) => {
                        said += &format!("  {} wrote:\n{}", one_line(&author.login), indented(&comment.text))
                    }
                    None => feedback.strangers += 1,
                }
            }
            let digest =
                remark_id.map(|id| keys::sha256_hex(format!("{id}\n{said}").as_bytes())[..16].to_owned());
            if said.is_empty() || digest.as_ref().is_some_and(|digest| answered.contains(digest)) {
                continue;
            }
            let place = match (path.as_deref().map(one_line), line) {
                (Some(path), Some(line)) => format!("{path}, line {line}"),
                (Some(path), None) => path,
                (None, _) => "the whole pull request".to_owned(),
            };
            if feedback.add(format!("On {place}:\n{said}")) {
                feedback.digests.extend(digest);
            }
        }
        if let Some(head) = &pull.head {
            for FailedStatus { name, description, url } in
                forge.failed_statuses(route, pull.number, head).await?
            {
                let details: String =
                    [description, url].iter().flatten().map(|detail| indented(detail)).collect();
                feedback.add(format!("The status {} failed:\n{details}", one_line(&shorten(&name, 200))));
            }
        }
        Ok(feedback)
    }

    /// Returns whether there was room for it.
    fn add(&mut self, item: String) -> bool {
        let item = shorten(&item, MAX_FEEDBACK / 5);
        let fits = self.items.iter().map(String::len).sum::<usize>() + item.len() <= MAX_FEEDBACK;
        self.without_room += usize::from(!fits);
        self.items.extend(fits.then_some(item));
        fits
    }

    pub(super) fn prompt(&self) -> Option<String> {
        let mut text = format!(
            "Your work is in a pull request, and has had this feedback. Deal with each point, or say why not.\n\n{}",
            self.items.join("\n")
        );
        if self.strangers > 0 {
            text += &format!(
                "\nLeft out: {} by people without write access.\n",
                count(self.strangers, "comment")
            );
        }
        if self.without_room > 0 {
            text += &format!("\nLeft for another round: {}.\n", count(self.without_room, "more point"));
        }
        (!self.items.is_empty()).then_some(text)
    }
}
