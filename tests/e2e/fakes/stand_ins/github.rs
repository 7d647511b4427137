//! GitHub's API.

use super::{Call, FINE_TOKEN, FIRST_ISSUE, Note, PAGE, Pull, WEAK_TOKEN, error, ok, strings};
use crate::fakes::forge::response;
use crate::lab::text;
use muster_common::base::keys::sha256_hex;
use serde_json::{Value, json};

fn user(login: &str) -> Value {
    json!({"login": login, "type": if login == "machine" || login.ends_with("[bot]") { "Bot" } else { "User" }})
}

fn actor(login: &str) -> Value {
    json!({"login": login.trim_end_matches("[bot]"), "__typename": user(login)["type"]})
}

fn comment((id, note): (u64, &Note)) -> Value {
    json!({"id": id, "user": user(&note.author), "body": note.text, "created_at": note.at})
}

impl Call<'_> {
    fn account(&self) -> &'static str {
        if self.is_app() { "helper[bot]" } else { "bot" }
    }

    /// A request that its `ETag` spares does not count towards the limit.
    pub(super) fn github(&mut self, path: &[&str]) -> Vec<u8> {
        let answer = String::from_utf8(self.route(path)).unwrap();
        let tag = format!("W/\"{}\"", sha256_hex(format!("{}{answer}", self.token).as_bytes()));
        if self.request.header("if-none-match") == Some(&tag) {
            self.state.spared += 1;
            return b"HTTP/1.1 304 Not Modified\r\nConnection: close\r\n\r\n".to_vec();
        }
        self.state.counted += 1;
        answer.replacen("\r\n", &format!("\r\nETag: {tag}\r\n"), 1).into_bytes()
    }

    fn route(&mut self, path: &[&str]) -> Vec<u8> {
        match path {
            _ if self.request.header("user-agent").is_none() => error(403, "no User-Agent"),
            ["api", "graphql"] => self.graphql(),
            [.., "check-runs"] if self.token == FINE_TOKEN => {
                error(403, "Resource not accessible by personal access token")
            }
            [.., "permission"] if self.token == FINE_TOKEN => {
                error(403, "Must have push access to view collaborator permission.")
            }
            ["api", "v3", "user"] if self.is_app() => error(403, "Resource not accessible by integration"),
            ["api", "v3", "user"] => {
                // A fine-grained token has no scopes.
                let scopes: &[&str] =
                    if self.token == WEAK_TOKEN { &[] } else { &["X-OAuth-Scopes: repo, workflow"] };
                response(200, scopes, &json!({"login": "bot", "id": 7}))
            }
            ["api", "v3", "repos", owner, name, rest @ ..] => {
                let index = self.state.projects.iter().position(|known| *known == format!("{owner}/{name}"));
                let answer = index.and_then(|index| self.in_repository(index as u64 + 1, rest));
                answer.unwrap_or_else(|| error(404, "Not Found"))
            }
            _ => error(404, "Not Found"),
        }
    }

    fn pull(&mut self, index: usize) -> Value {
        let pull = self.state.pulls[index].clone();
        json!({
            "number": index + 1,
            "node_id": format!("PR_{index}"),
            "html_url": self.page_of(pull.project, "pull", index as u64 + 1),
            "state": if pull.is_merged || pull.is_closed { "closed" } else { "open" },
            "title": pull.title,
            "user": user("bot"),
            "body": pull.description,
            "created_at": "2030-01-01T00:00:00Z",
            "updated_at": pull.updated_at,
            "merged_at": pull.is_merged.then_some("2030-01-02T00:00:00Z"),
            "mergeable": !self.site.has_conflict(&mut self.state, &pull),
            "base": {"ref": pull.target},
            "head": {"ref": pull.branch, "sha": self.tip(pull.source, &pull.branch).unwrap_or("0".repeat(40)), "repo": {"id": pull.source}},
        })
    }

    pub(super) fn page_of(&self, project: u64, kind: &str, number: u64) -> String {
        format!(
            "{}/{}/{kind}/{number}",
            self.site.url.get().unwrap(),
            self.state.projects[project.max(1) as usize - 1]
        )
    }

    /// A pull request is an issue too.
    fn issue(&mut self, number: u64) -> Option<Value> {
        let url = self.page_of(1, "issues", number);
        let Some(issue) = self.state.issue(number) else {
            let pull = (number as usize <= self.state.pulls.len()).then(|| self.pull(number as usize - 1))?;
            let kept = ["number", "html_url", "state", "title", "user", "body", "created_at", "updated_at"]
                .map(|key| (key, pull[key].clone()));
            return Some(
                kept.into_iter()
                    .chain([("labels", json!([])), ("pull_request", json!({"html_url": pull["html_url"]}))])
                    .collect(),
            );
        };
        Some(json!({
            "number": number, "html_url": url, "state": if issue.is_open { "open" } else { "closed" }, "title": issue.title,
            "body": issue.text, "user": user(&issue.author), "created_at": issue.created_at, "updated_at": issue.updated_at,
            "labels": Vec::from_iter(issue.labels().iter().map(|name| json!({"name": name}))),
        }))
    }

    fn in_repository(&mut self, id: u64, rest: &[&str]) -> Option<Vec<u8>> {
        let place = |head: &str| {
            head.split_once(':')
                .map(|(owner, branch)| (if owner == "bot" { 2 } else { id }, branch.to_owned()))
        };
        let number = rest.get(1).and_then(|number| number.parse::<u64>().ok()).unwrap_or(1);
        let index = number as usize - 1;
        Some(match (self.request.method.as_str(), rest) {
            ("GET", []) => ok(json!({
                "id": id, "default_branch": "trunk", "fork": id == 2, "archived": false, "allow_merge_commit": false,
                "allow_squash_merge": true, "permissions": {"admin": false, "push": !self.is_app(), "pull": !self.is_app()},
            })),
            ("GET", ["branches", branch]) => ok(json!({"commit": {"sha": self.tip(id, branch)?}})),
            ("GET", ["pulls"]) => {
                let head = place(&self.query("head")?)?;
                let is_from_it = |index: &usize| {
                    (self.state.pulls[*index].source, self.state.pulls[*index].branch.clone()) == head
                };
                let found = Vec::from_iter((0..self.state.pulls.len()).rev().filter(is_from_it));
                let found = Vec::from_iter(found.into_iter().map(|index| self.pull(index)));
                self.list(found)
            }
            // The fork is an organisation's.
            ("POST", ["pulls"])
                if place(&self.field("head"))?.0 == 2 && self.body["maintainer_can_modify"] != false =>
            {
                response(
                    422,
                    &[],
                    &json!({"message": "Validation Failed", "errors": [{"field": "fork_collab", "code": "invalid"}]}),
                )
            }
            ("POST", ["pulls"]) => {
                let ((source, branch), is_draft) = (place(&self.field("head"))?, self.body["draft"] == true);
                let (target, title, description) =
                    (self.field("base"), self.field("title"), self.field("body"));
                match self.open(Pull {
                    project: id,
                    source,
                    branch,
                    target,
                    title,
                    description,
                    is_draft,
                    ..Pull::default()
                }) {
                    Some(index) => response(201, &[], &self.pull(index)),
                    None => response(
                        422,
                        &[],
                        &json!({"message": "Validation Failed", "errors": [{"message": "exists"}]}),
                    ),
                }
            }
            ("GET", ["pulls", _]) => ok(self.pull(index)),
            ("PATCH", ["pulls", _]) if self.body["state"] == "closed" => {
                self.state.pulls[index].is_closed = true;
                ok(self.pull(index))
            }
            ("PATCH", ["pulls", _]) => {
                self.state.pulls[index].description = self.field("body");
                ok(self.pull(index))
            }
            // The token is an admin's, which no rule binds.
            ("PUT", ["pulls", _, "merge"]) if self.body["merge_method"] != "squash" => {
                error(405, "That way to merge is not allowed on this repository.")
            }
            ("PUT", ["pulls", _, "merge"]) if self.pull(index)["head"]["sha"] != self.body["sha"] => {
                error(409, "Head branch was modified.")
            }
            ("PUT", ["pulls", _, "merge"]) => {
                self.site.merge(&mut self.state, index);
                let commit = self.tip(id, &self.state.pulls[index].target);
                ok(json!({"merged": true, "sha": commit, "message": "Merged"}))
            }
            ("POST", ["pulls", _, "requested_reviewers"])
                if strings(&self.body["reviewers"]).iter().any(|login| login != "writer") =>
            {
                error(422, "Reviews may only be requested from collaborators.")
            }
            ("POST", ["pulls", _, "requested_reviewers"]) => {
                self.state.pulls[index].reviewers = strings(&self.body["reviewers"]);
                response(201, &[], &json!({"number": number}))
            }
            ("GET", ["pulls", _, "reviews"]) => self.list(self.state.reviews.clone()),
            ("GET", ["pulls", _, "comments"]) => {
                self.list(self.state.notes_on(number).filter(|(_, note)| note.thread.is_some()).map(comment))
            }
            ("GET", ["issues"]) => {
                let numbers = (1..=self.state.pulls.len() as u64)
                    .chain(FIRST_ISSUE..FIRST_ISSUE + self.state.issues.len() as u64);
                let all = numbers.filter_map(|number| self.issue(number)).collect();
                self.changed("since", all)
            }
            ("PATCH", ["issues", "comments", note]) => {
                let (id, text) = (note.parse::<u64>().ok()?, self.field("body"));
                let note = self.state.notes.get_mut(id as usize - 100)?;
                note.text = text;
                ok(comment((id, note)))
            }
            ("GET", ["issues", _]) => ok(self.issue(number)?),
            ("GET", ["issues", _, "events"]) => {
                let all = self.state.issue(number).into_iter().flat_map(|issue| &issue.labellings).zip(500..).map(|((name, is_on, by, at), id)| {
                    let event = if *is_on { "labeled" } else { "unlabeled" };
                    json!({"id": id, "event": event, "actor": user(by), "created_at": at, "label": {"name": name}})
                });
                let all = Vec::from_iter(all);
                self.list(all)
            }
            ("GET", ["issues", _, "comments"]) => {
                let own = self.state.notes_on(number).filter(|(_, note)| note.thread.is_none()).map(comment);
                self.list(self.state.comments.iter().cloned().chain(own))
            }
            ("POST", ["issues", _, "comments"]) => {
                let (by, text) = (self.account(), self.field("body"));
                let id = self.site.add_note(&mut self.state, number, by, &text, None);
                response(201, &[], &comment((id, self.state.notes.last()?)))
            }
            ("POST", ["issues", _, "labels"]) => {
                self.state.pulls[index].labels = strings(&self.body["labels"]);
                ok(self.state.pulls[index].labels.iter().map(|name| json!({"name": name})).collect())
            }
            ("GET", ["commits", commit, "status"]) => {
                let own = self.state.checks_of(commit).into_iter().filter(|(_, check)| check.log.is_none());
                let own = own.map(|(_, check)| json!({"context": check.name, "state": if check.has_passed { "success" } else { "failure" }}));
                self.page(
                    &Vec::from_iter(self.state.statuses.iter().cloned().chain(own)),
                    |page| json!({"statuses": page}),
                )
            }
            ("GET", ["commits", commit, "check-runs"]) => {
                let own = self.state.checks_of(commit).into_iter().filter(|(_, check)| check.log.is_some()).map(|(job, check)| {
                    let conclusion = if check.has_passed { "success" } else { "failure" };
                    json!({"id": job, "name": check.name, "conclusion": conclusion, "html_url": self.page_of(id, "actions/runs/1/job", job)})
                });
                self.page(
                    &Vec::from_iter(self.state.check_runs.iter().cloned().chain(own)),
                    |page| json!({"check_runs": page}),
                )
            }
            ("POST", ["statuses", _]) if self.is_app() => {
                error(403, "Resource not accessible by integration")
            }
            ("POST", ["statuses", _]) if self.field("description").chars().count() > 140 => {
                error(422, "Validation Failed")
            }
            ("POST", ["statuses", commit]) => {
                self.add_check(commit, self.field("context"), self.body["state"] == "success")
            }
            ("POST", ["check-runs"]) if self.is_app() => self.add_check(
                &self.field("head_sha"),
                self.field("name"),
                self.body["conclusion"] == "success",
            ),
            ("GET", ["actions", "runs"]) => {
                self.page(&self.state.check_runs, |page| json!({"workflow_runs": page}))
            }
            ("GET", ["actions", "jobs", job, "logs"]) => response(
                302,
                &[&format!("Location: {}/storage/{job}?signature=1", self.site.url.get()?)],
                &Value::Null,
            ),
            ("GET", ["collaborators", "writer" | "machine" | "bot", "permission"]) => {
                ok(json!({"permission": "write", "role_name": "maintain"}))
            }
            ("GET", ["collaborators", "reader", "permission"]) => {
                ok(json!({"permission": "read", "role_name": "triage"}))
            }
            _ => return None,
        })
    }

    fn graphql(&mut self) -> Vec<u8> {
        let (query, given) = (self.field("query"), self.body["variables"].clone());
        let number = given["number"].as_u64().unwrap_or_default();
        let of_pull = |fields: Value| json!({"repository": {"pullRequest": fields}});
        let data = if query.contains("authorCanPushToRepository") {
            let by = |login| json!({"authorCanPushToRepository": login == "writer", "author": actor(login)});
            of_pull(json!({"reviews": {"nodes": [by("reader"), by("writer")]}}))
        } else if query.contains("reviewThreads") {
            of_pull(
                json!({"reviewThreads": self.threads(number, given["after"].as_str().map_or(0, |cursor| cursor.parse().unwrap()))}),
            )
        } else if query.contains("mergeStateStatus") {
            let is_ready = self.site.is_ready(&self.state, &self.state.pulls[number as usize - 1]);
            let status = if is_ready { "CLEAN" } else { "BLOCKED" };
            of_pull(json!({"mergeStateStatus": status, "isMergeQueueEnabled": self.state.has_merge_queue}))
        } else if query.contains("lastEditedAt") {
            let (by, at) = self.state.issue(number).and_then(|issue| issue.edits.last().cloned()).unzip();
            json!({"repository": {"issueOrPullRequest": {"lastEditedAt": at, "editor": by.as_deref().map(actor)}}})
        } else if query.contains("addPullRequestReviewThreadReply") {
            let (first, by) = (
                text(&given["thread"]).strip_prefix("PRRT_").unwrap().parse::<u64>().unwrap(),
                self.account(),
            );
            let on = self.state.notes[first as usize - 100].on;
            let id = self.site.add_note(&mut self.state, on, by, text(&given["body"]), Some(first));
            json!({"addPullRequestReviewThreadReply": {"comment": {"id": format!("PRRC_{id}")}}})
        } else {
            assert!(query.contains("enablePullRequestAutoMerge") && given["method"] == "SQUASH", "{query}");
            let index: usize = text(&given["pull"]).strip_prefix("PR_").unwrap().parse().unwrap();
            if self.site.is_ready(&self.state, &self.state.pulls[index]) && !self.state.has_merge_queue {
                return ok(
                    json!({"data": null, "errors": [{"type": "UNPROCESSABLE", "message": "Pull request is in clean status"}]}),
                );
            }
            self.state.pulls[index].auto_merge = true;
            json!({"enablePullRequestAutoMerge": {"clientMutationId": null}})
        };
        ok(json!({"data": data}))
    }

    fn threads(&self, number: u64, start: usize) -> Value {
        let thread = |(first, _): (u64, &Note)| {
            let notes = self.state.notes_on(number).filter(|(_, note)| note.thread == Some(first));
            let nodes = Vec::from_iter(notes.map(
                |(_, note)| json!({"state": "SUBMITTED", "body": note.text, "author": actor(&note.author)}),
            ));
            json!({"id": format!("PRRT_{first}"), "isResolved": false, "path": "a.txt", "line": null, "originalLine": 1, "comments": {"nodes": nodes}})
        };
        let own = self.state.notes_on(number).filter(|(id, note)| note.thread == Some(*id)).map(thread);
        let all = Vec::from_iter(self.state.threads.iter().cloned().chain(own));
        let end = all.len().min(start + PAGE);
        json!({"pageInfo": {"hasNextPage": end < all.len(), "endCursor": end.to_string()}, "nodes": all[start..end]})
    }
}
