//! GitLab's API.

use super::{Call, FIRST_ISSUE, Note, Pull, WEAK_TOKEN, error, ok};
use crate::fakes::forge::response;
use serde_json::{Value, json};

/// The number is the role too: a developer is 30, and a reporter 20.
const USERS: [(&str, u64); 5] =
    [("writer", 30), ("reader", 20), ("machine", 40), ("bot", 35), ("stranger", 99)];

fn user(login: &str) -> Value {
    json!({"id": USERS.iter().find(|(name, _)| *name == login).unwrap().1, "username": login})
}

fn note((id, note): (u64, &Note)) -> Value {
    let is_on_a_line = note.thread.is_some();
    json!({
        "id": id, "body": note.text, "author": user(&note.author), "created_at": note.at, "system": false, "internal": false,
        "resolvable": is_on_a_line, "resolved": is_on_a_line.then_some(false),
        "position": is_on_a_line.then(|| json!({"new_path": "a.txt", "new_line": 1, "old_line": null})),
    })
}

impl Call<'_> {
    pub(super) fn gitlab(&mut self, path: &[&str]) -> Vec<u8> {
        self.state.counted += 1;
        match path {
            ["api", "v4", "user"] => ok(user("bot")),
            ["api", "v4", "users"] => ok(USERS
                .iter()
                .filter(|(name, _)| self.query("username").unwrap() == *name)
                .map(|(name, _)| user(name))
                .collect()),
            ["api", "v4", "users", id] => {
                ok(json!({"id": id.parse::<u64>().unwrap(), "username": "some", "bot": *id == "40"}))
            }
            ["api", "v4", "personal_access_tokens", "self"] => ok(
                json!({"scopes": [if self.token == WEAK_TOKEN { "read_api" } else { "api" }], "expires_at": "2099-01-31"}),
            ),
            ["api", "v4", "projects", project, rest @ ..] => {
                let by_path =
                    self.state.projects.iter().position(|known| *known == project.replace("%2F", "/"));
                let Some(id) = by_path.map(|index| index as u64 + 1).or(project.parse().ok()) else {
                    return error(404, "404 Project Not Found");
                };
                self.in_project(id, rest).unwrap_or_else(|| error(404, "404 Not found"))
            }
            _ => error(404, "Not Found"),
        }
    }

    fn merge_request(&mut self, index: usize) -> Value {
        let pull = self.state.pulls[index].clone();
        json!({
            "id": 900 + index,
            "iid": index + 1,
            "web_url": self.page_of(pull.project, "-/merge_requests", index as u64 + 1),
            "state": if pull.is_merged { "merged" } else if pull.is_closed { "closed" } else { "opened" },
            "title": pull.title,
            "description": pull.description,
            "author": user("bot"),
            "labels": pull.labels,
            "created_at": "2030-01-01T00:00:00.000Z",
            "updated_at": pull.updated_at,
            "has_conflicts": self.site.has_conflict(&mut self.state, &pull),
            "source_project_id": pull.source,
            "source_branch": pull.branch,
            "target_branch": pull.target,
            "sha": self.tip(pull.source, &pull.branch),
            // That of the merged result, which has a commit of its own.
            "head_pipeline": {"id": 5000 + index, "project_id": pull.project, "sha": "5".repeat(40),
                "ref": format!("refs/merge-requests/{}/merge", index + 1), "source": if self.state.has_only_statuses { "external" } else { "merge_request_event" }},
        })
    }

    fn issuable(&mut self, number: u64) -> Option<Value> {
        let url = self.page_of(1, "-/issues", number);
        let issue = self.state.issue(number)?;
        Some(json!({
            "iid": number, "web_url": url, "state": if issue.is_open { "opened" } else { "closed" }, "title": issue.title,
            "description": issue.text, "author": user(&issue.author), "labels": issue.labels(), "confidential": issue.title == "Confidential",
            "created_at": issue.created_at, "updated_at": issue.updated_at,
        }))
    }

    fn in_project(&mut self, id: u64, rest: &[&str]) -> Option<Vec<u8>> {
        let number = rest.get(1).and_then(|number| number.parse::<u64>().ok()).unwrap_or(1);
        let index = number as usize - 1;
        Some(match (self.request.method.as_str(), rest) {
            ("GET", []) => ok(
                json!({"id": id, "default_branch": "trunk", "archived": false, "forked_from_project": (id == 2).then(|| json!({"id": 1}))}),
            ),
            ("GET", ["repository", "branches", branch]) => {
                ok(json!({"commit": {"id": self.tip(id, branch)?}}))
            }
            ("GET", ["merge_requests"]) => {
                let mut all =
                    Vec::from_iter((0..self.state.pulls.len()).rev().map(|index| self.merge_request(index)));
                // Only a single one has it.
                all.iter_mut().for_each(|one| drop(one.as_object_mut().unwrap().remove("head_pipeline")));
                let Some(branch) = self.query("source_branch") else {
                    return Some(self.changed("updated_after", all));
                };
                all.retain(|request| request["source_branch"] == branch);
                self.list(all)
            }
            ("POST", ["merge_requests"]) => {
                let (branch, target, project) = (
                    self.field("source_branch"),
                    self.field("target_branch"),
                    self.body["target_project_id"].as_u64()?,
                );
                if !self.state.known_branches.contains(&branch) {
                    self.state.known_branches.push(branch);
                    return Some(error(400, json!({"source_branch": ["does not exist"]})));
                }
                let (title, description) = (self.field("title"), self.field("description"));
                let is_draft = title.starts_with("Draft:");
                match self.open(Pull {
                    project,
                    source: id,
                    branch,
                    target,
                    title,
                    description,
                    is_draft,
                    ..Pull::default()
                }) {
                    Some(index) => response(201, &[], &self.merge_request(index)),
                    None => error(409, ["there is an open one for this source branch"]),
                }
            }
            ("GET", ["merge_requests", _]) => ok(self.merge_request(index)),
            ("PUT", ["merge_requests", _]) => {
                let pull = &mut self.state.pulls[index];
                pull.is_closed |= self.body["state_event"] == "close";
                pull.description = self.body["description"].as_str().unwrap_or(&pull.description).to_owned();
                pull.labels.extend(
                    self.body["add_labels"]
                        .as_str()
                        .into_iter()
                        .flat_map(|names| names.split(','))
                        .map(str::to_owned),
                );
                let asked = USERS.iter().filter(|(_, id)| {
                    self.body["reviewer_ids"].as_array().is_some_and(|ids| ids.contains(&json!(id)))
                });
                pull.reviewers.extend(asked.map(|(name, _)| name.to_string()));
                ok(self.merge_request(index))
            }
            ("PUT", ["merge_requests", _, "merge"])
                if self.merge_request(index)["sha"] != self.body["sha"] =>
            {
                error(409, "SHA does not match HEAD of source branch")
            }
            ("PUT", ["merge_requests", _, "merge"]) => {
                match (
                    self.site.is_ready(&self.state, &self.state.pulls[index]),
                    self.body["auto_merge"] == true,
                ) {
                    (true, _) => self.site.merge(&mut self.state, index),
                    (false, true) => self.state.pulls[index].auto_merge = true,
                    (false, false) => return Some(error(405, "405 Method Not Allowed")),
                }
                ok(self.merge_request(index))
            }
            ("GET", ["merge_requests", _, "discussions"]) => {
                let firsts = self
                    .state
                    .notes_on(number)
                    .filter(|(id, note)| note.thread.is_none_or(|first| first == *id));
                let own = firsts.map(|(first, _)| {
                    let notes =
                        self.state.notes_on(number).filter(|(id, note)| note.thread.unwrap_or(*id) == first);
                    json!({"id": first.to_string(), "notes": Vec::from_iter(notes.map(note))})
                });
                self.list(self.state.threads.iter().cloned().chain(own))
            }
            ("POST", [_, _, "notes"] | ["merge_requests", _, "discussions", _, "notes"]) => {
                let (thread, text) = (rest.get(3).and_then(|first| first.parse().ok()), self.field("body"));
                let id = self.site.add_note(&mut self.state, number, "bot", &text, thread);
                response(201, &[], &note((id, self.state.notes.last()?)))
            }
            ("PUT", [_, _, "notes", id]) => {
                let (id, text) = (id.parse::<u64>().ok()?, self.field("body"));
                let edited = self.state.notes.get_mut(id as usize - 100)?;
                edited.text = text;
                ok(note((id, edited)))
            }
            ("GET", [_, _, "notes"]) => {
                // An edit that ticks a box is noted as nothing else.
                let edits = self.state.issue(number).into_iter().flat_map(|issue| &issue.edits).map(|(by, at)| {
                    json!({"id": 1, "body": "marked the checklist item **a** as completed", "author": user(by), "created_at": at, "system": true, "resolvable": false})
                });
                let edits = Vec::from_iter(edits);
                self.list(self.state.notes_on(number).map(note).chain(edits))
            }
            ("GET", ["issues"]) => {
                let all = (FIRST_ISSUE..).map_while(|number| self.issuable(number)).collect();
                self.changed("updated_after", all)
            }
            ("GET", ["issues", _]) => ok(self.issuable(number)?),
            ("GET", ["issues", _, "resource_label_events"]) => {
                let all = self.state.issue(number)?.labellings.iter().zip(500..).map(|((name, is_on, by, at), id)| {
                    json!({"id": id, "action": if *is_on { "add" } else { "remove" }, "user": user(by), "created_at": at, "label": {"name": name}})
                });
                let all = Vec::from_iter(all);
                self.list(all)
            }
            ("GET", ["pipelines"]) => ok(
                json!([{"id": 4000, "project_id": id, "source": "push", "sha": self.query("sha").unwrap_or("4".repeat(40))}]),
            ),
            ("GET", ["repository", "commits", commit, "statuses"]) => {
                let Some(pipeline) = self.query("pipeline_id") else {
                    return Some(self.list([&self.state.old_statuses[..], &self.state.statuses].concat()));
                };
                let pull =
                    pipeline.parse::<usize>().ok()?.checked_sub(5000).map(|index| &self.state.pulls[index]);
                let commit =
                    pull.and_then(|pull| self.tip(pull.source, &pull.branch)).unwrap_or(commit.to_string());
                let own = self.state.checks_of(&commit).into_iter().map(|(job, check)| {
                    json!({"id": job, "name": check.name, "status": if check.has_passed { "success" } else { "failed" }, "allow_failure": false})
                });
                self.list(self.state.statuses.iter().cloned().chain(own))
            }
            ("POST", ["statuses", commit])
                if ["success", "failed"].contains(&self.field("state").as_str()) =>
            {
                self.add_check(commit, self.field("context"), self.body["state"] == "success")
            }
            ("GET", ["jobs", job, "trace"]) => self.log(job)?,
            ("GET", ["members", "all", user]) if *user != "99" => {
                ok(json!({"access_level": user.parse::<u64>().ok()?}))
            }
            _ => return None,
        })
    }
}
