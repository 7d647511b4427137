//! Gitea, and Forgejo, which has the same API.

mod ci;
mod tracker;

use super::http::{Api, escaped, http_status, unless};
use super::shapes::{self, Label, Permission, PullRequest, Remark, Repository, User};
use super::{Account, Comment, Forge, NewPull, Person, Project, ProjectPath, Pull, ReplyTo, Route, Thread};
use jiff::Timestamp;
use muster_common::base::ids::{self, CommitId};
use muster_common::{Error, refuse_unless};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const SCOPES: &str = "read:user, write:repository and write:issue";

pub(super) struct Gitea(pub Api);

#[derive(Deserialize)]
struct ReviewComment {
    id: u64,
    /// A reply has that of the comment that it answers.
    pull_request_review_id: u64,
    user: Option<User>,
    body: String,
    path: String,
    /// The line in the new file, or else 0 and the line in the old one.
    position: u64,
    original_position: u64,
    resolver: Option<User>,
}

#[derive(Deserialize)]
struct Team {
    permission: String,
    units_map: Option<BTreeMap<String, String>>,
}

impl Team {
    fn can_write(&self) -> bool {
        let code = self.units_map.as_ref().and_then(|units| units.get("repo.code"));
        ["admin", "owner"].contains(&self.permission.as_str())
            || code.is_some_and(|level| shapes::is_write(level))
    }
}

/// A review's comments on one line are a conversation, which is resolved if its first one is.
fn conversations(mut comments: Vec<ReviewComment>) -> impl Iterator<Item = Thread> {
    comments.sort_by_key(|comment| comment.id);
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for comment in comments {
        by_line
            .entry((
                comment.path.clone(),
                comment.position,
                comment.original_position,
                comment.pull_request_review_id,
            ))
            .or_default()
            .push(comment);
    }
    let open =
        by_line.into_iter().filter(|(_, all)| all.first().is_some_and(|first| first.resolver.is_none()));
    open.map(|((path, new, old, _), all)| Thread {
        remark_id: None,
        reply_to: Some(ReplyTo::Line { path: path.clone(), new, old }),
        is_approval: false,
        path: Some(path),
        line: Some(new.max(old)),
        comments: all
            .into_iter()
            .map(|one| Comment { author: one.user.map(Into::into), text: one.body })
            .collect(),
    })
}

impl Gitea {
    fn url(&self, project: &ProjectPath, rest: &str) -> Result<String, Error> {
        let (owner, name) = project.owner_and_name()?;
        Ok(format!("{}/api/v1/repos/{owner}/{name}{rest}", self.0.forge))
    }

    /// For an account that is not the repository's admin. Those who can be assigned are the ones who can write,
    /// unless a team may only read.
    async fn is_assignable_writer(&self, project: &ProjectPath, person: &Person) -> Result<bool, Error> {
        let assignable: Vec<User> = self.0.get(&self.url(project, "/assignees")?).await?;
        if !assignable.iter().any(|user| user.login == person.login) {
            return Ok(false);
        }
        // A person's own repository has no teams.
        let teams = unless(&[405], self.0.get::<Vec<Team>>(&self.url(project, "/teams")?).await)?;
        refuse_unless!(
            teams.iter().flatten().all(Team::can_write),
            "{} tells only an admin of {project} who can write to it, because one of its teams cannot; make the \
             token's account an admin of the repository",
            self.0.forge
        );
        Ok(true)
    }
}

#[async_trait::async_trait]
impl Forge for Gitea {
    /// A token cannot list its scopes, but a call outside them is refused before anything else is looked at.
    async fn account(&self) -> Result<Account, Error> {
        let api = format!("{}/api/v1", self.0.forge);
        let probed = async {
            let User { login, .. } = self.0.get(&format!("{api}/user")).await?;
            let absent = format!("{api}/repos/{}/no-repository-{}", escaped(&login), ids::random_id());
            unless(&[404], self.0.send::<Value>(Method::PATCH, &absent, json!({})).await)?;
            let comments = format!("{absent}/issues/1/comments");
            unless(&[404], self.0.get::<Value>(&comments).await)?;
            let commented = unless(&[404], self.0.send::<Value>(Method::POST, &comments, json!({})).await);
            let may_comment = unless(&[403], commented)?.is_some();
            let warning =
                "without the scope `write:issue`, the hub cannot comment or label, so it runs no trigger";
            Ok(Account {
                login,
                warnings: Vec::from_iter((!may_comment).then(|| warning.to_owned())),
                may_comment,
            })
        };
        probed.await.map_err(|fault: Error| match http_status(&fault) {
            Some(403) => Error::refused(format!("the token needs the scopes {SCOPES}\n{fault}")),
            _ => fault,
        })
    }

    async fn project(&self, path: &ProjectPath) -> Result<Project, Error> {
        Ok(self.0.get::<Repository>(&self.url(path, "")?).await?.at(path))
    }

    /// The list has no filter by branch. It is newest first.
    async fn pulls(&self, route: &Route, branch: &str, since: Timestamp) -> Result<Vec<Pull>, Error> {
        let url = self.url(&route.target.path, "/pulls?state=all&limit=50")?;
        let is_older = |pull: &Option<PullRequest>| pull.as_ref().is_some_and(|pull| pull.created_at < since);
        let pulls = self.0.pages(&url, |page: Vec<Option<PullRequest>>| page, is_older).await?;
        Ok(pulls.into_iter().flatten().filter(|pull| pull.is_from(route, branch)).map(Into::into).collect())
    }

    async fn pull(&self, route: &Route, number: u64) -> Result<Pull, Error> {
        Ok(self
            .0
            .get::<PullRequest>(&self.url(&route.target.path, &format!("/pulls/{number}"))?)
            .await?
            .into())
    }

    async fn open_pull(&self, route: &Route, pull: &NewPull<'_>) -> Result<Pull, Error> {
        let head =
            if route.is_via_fork() { shapes::qualified(route, pull.branch)? } else { pull.branch.to_owned() };
        let body = json!({"head": head, "base": pull.target, "title": pull.title_with("WIP"), "body": pull.description});
        Ok(self
            .0
            .send::<PullRequest>(Method::POST, &self.url(&route.target.path, "/pulls")?, body)
            .await?
            .into())
    }

    async fn set_description(&self, route: &Route, number: u64, text: &str) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}"))?;
        self.0.send::<Value>(Method::PATCH, &url, json!({"body": text})).await.map(drop)
    }

    async fn close_pull(&self, route: &Route, number: u64) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}"))?;
        self.0.send::<Value>(Method::PATCH, &url, json!({"state": "closed"})).await.map(drop)
    }

    async fn threads(&self, route: &Route, number: u64) -> Result<Vec<Thread>, Error> {
        let url = |rest: String| self.url(&route.target.path, &rest);
        let mut remarks: Vec<Remark> =
            self.0.list(&url(format!("/pulls/{number}/reviews?limit=50"))?).await?;
        remarks.retain(Remark::counts);
        let mut on_lines = Vec::new();
        for review in remarks.iter().filter(|review| review.comments_count > 0) {
            let comments = url(format!("/pulls/{number}/reviews/{}/comments", review.id))?;
            on_lines.extend(self.0.get::<Vec<ReviewComment>>(&comments).await?);
        }
        remarks.extend(self.0.get::<Vec<Remark>>(&url(format!("/issues/{number}/comments"))?).await?);
        Ok(remarks.into_iter().map(Remark::into_thread).chain(conversations(on_lines)).collect())
    }

    /// The API has no replies. A comment on the same line stands beneath the others.
    async fn reply(&self, route: &Route, number: u64, to: &ReplyTo, text: &str) -> Result<(), Error> {
        let ReplyTo::Line { path, new, old } = to else {
            return Err(Error::refused("the thread is another forge's"));
        };
        let comment = json!({"path": path, "new_position": new, "old_position": old, "body": text});
        let url = self.url(&route.target.path, &format!("/pulls/{number}/reviews"))?;
        self.0
            .send::<Value>(Method::POST, &url, json!({"event": "COMMENT", "comments": [comment]}))
            .await
            .map(drop)
    }

    /// It passes over a label that the repository lacks.
    async fn add_labels(&self, route: &Route, number: u64, labels: &[String]) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/issues/{number}/labels"))?;
        let has: Vec<Label> = self.0.send(Method::POST, &url, json!({"labels": labels})).await?;
        match labels.iter().find(|wanted| !has.iter().any(|label| label.name.eq_ignore_ascii_case(wanted))) {
            Some(absent) => Err(Error::refused(format!("{} has no label `{absent}`", route.target.path))),
            None => Ok(()),
        }
    }

    async fn request_reviews(&self, route: &Route, number: u64, logins: &[String]) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}/requested_reviewers"))?;
        self.0.send::<Value>(Method::POST, &url, shapes::reviewers(logins)).await.map(drop)
    }

    async fn merge_when_ready(&self, route: &Route, pull: &Pull, head: &CommitId) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{}/merge", pull.number))?;
        let body = json!({"Do": route.target.merge_method, "head_commit_id": head, "merge_when_checks_succeed": true});
        let ask = async || unless(&[409], self.0.send::<Value>(Method::POST, &url, body.clone()).await);
        let mut asked = ask().await;
        // It has been asked already. It overlooks a status that comes while it examines a push, and asking anew makes it look.
        if let Ok(None) = asked {
            unless(&[403, 404], self.0.call::<Value>(Method::DELETE, &url, None).await)?;
            asked = ask().await;
        }
        match asked {
            Err(fault) if http_status(&fault) == Some(405) && pull.may_conflict => {
                Err(fault.with_kind(muster_common::Kind::Upstream))
            }
            asked => asked.map(drop),
        }
    }

    async fn can_write(&self, route: &Route, _: Option<u64>, person: &Person) -> Result<bool, Error> {
        let project = &route.target.path;
        let url = self.url(project, &format!("/collaborators/{}/permission", escaped(&person.login)))?;
        match self.0.get::<Permission>(&url).await {
            Err(fault) if http_status(&fault) == Some(403) => {
                self.is_assignable_writer(project, person).await
            }
            answer => Ok(unless(&[404], answer)?.is_some_and(|found| found.is_write())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolving_a_conversation_closes_its_replies_and_no_later_review() {
        let comment = |(id, review, line, resolver): (u64, u64, u64, Value)| {
            let fields = json!({"id": id, "user": null, "body": format!("c{id}"), "path": "a", "position": line,
                "original_position": 0, "pull_request_review_id": review, "resolver": resolver});
            serde_json::from_value(fields).unwrap()
        };
        let all = [
            (4, 1, 2, json!(null)),
            (3, 1, 1, json!(null)),
            (1, 1, 1, json!({"login": "x"})),
            (2, 1, 2, json!(null)),
            (5, 2, 1, json!(null)),
        ];
        let open = conversations(all.into_iter().map(comment).collect());
        let texts: Vec<Vec<_>> =
            open.map(|thread| thread.comments.into_iter().map(|one| one.text).collect()).collect();
        assert_eq!(texts, [&["c5"][..], &["c2", "c4"]]);
    }
}
