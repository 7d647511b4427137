//! What the options of `continue` and `retry` do to the earlier job's spec.

use super::keys::{KEYS, Options};
use super::milliseconds;
use crate::job::publish::{Publish, PullOptions};
use crate::job::spec::{JobSpec, StepKind};
use crate::{Error, Result, require};

fn add<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

impl Options {
    /// Reads the JSON object of a request.
    pub fn of_changes(json: Option<&str>) -> Result<Self> {
        let options = Self::from_json(&crate::base::wire::json(json.unwrap_or("{}"), "object of changes")?)?;
        match KEYS.iter().find(|key| !key.can_change() && (key.is_set)(&options)) {
            Some(key) => {
                Err(Error::invalid("this stays as in the earlier job").about(key.name).in_field(key.name))
            }
            None => Ok(options),
        }
    }

    /// Setup steps and checks take the place of the job's. Other lists are added to it, and tables go name by name.
    pub fn change(self, mut spec: JobSpec) -> Result<JobSpec> {
        #[rustfmt::skip]
        let Self {
            setup, checks, isolation, image, node, labels, cpus, memory, timeout, priority, retries, env, allow, secrets, caches,
            fix, max_cost, max_tokens, stall, publish, base, allow_unpushed, agent, model, endpoint, workdir, services, artifacts, tools,
            review, answer_timeout, draft, pr_reviewers, pr_labels, auto_merge,
            // None of these can change.
            attach: _, steps: _, command: _, prompt: _, variants: _, no_defaults: _, queue: _, repo: _, r#ref: _, dirty: _, include: _,
            issue: _, omit: _, with: _, no_repo: _, after: _, written_at: _, agents_at: _,
        } = self;
        require!(agent.len() <= 1, [agent], "give {agent} once");
        let is_for_an_agent = !agent.is_empty() || model.is_some() || endpoint.is_some();
        require!(
            !is_for_an_agent || spec.has(StepKind::Agent),
            [agent, model, endpoint],
            "{agent}, {model} and {endpoint} are for an agent, and the job has none"
        );
        for step in &mut spec.steps {
            let Some(task) = &mut step.agent else { continue };
            task.endpoint = endpoint.clone().or(task.endpoint.take());
            if step.kind == StepKind::Review {
                continue;
            }
            if let Some(other) = agent.first().filter(|name| **name != task.name) {
                (task.name, task.model) = (other.clone(), None);
            }
            task.model = model.as_ref().and_then(|model| model.of(&task.name)).or(task.model.take());
        }

        let is_work = |kind| matches!(kind, StepKind::Agent | StepKind::Command);
        let workdir = workdir.or_else(|| spec.steps.iter().find(|step| is_work(step.kind))?.workdir.clone());
        for step in spec.steps.iter_mut().filter(|step| is_work(step.kind)) {
            step.workdir.clone_from(&workdir);
        }
        let review =
            Vec::from_iter(review.map(|name| super::specs::reviewer(&name, model.as_ref(), &spec.steps)));
        for mut steps in [setup, checks, review] {
            steps.iter_mut().for_each(|step| step.workdir.clone_from(&workdir));
            spec.steps.retain(|old| steps.first().is_none_or(|new| new.kind != old.kind));
            spec.steps.extend(steps);
        }
        spec.steps.sort_by_key(|step| step.kind.phase());

        spec.env.retain(|name, _| !secrets.iter().any(|secret| secret.as_str() == name));
        spec.secrets.retain(|secret| !env.contains_key(secret.as_str()));
        spec.env.extend(env);
        spec.labels.extend(labels);
        spec.services.retain(|old| !services.iter().any(|new| new.name == old.name));
        spec.services.extend(services);
        add(&mut spec.allow, allow);
        add(&mut spec.secrets, secrets);
        add(&mut spec.caches, caches);
        add(&mut spec.artifacts, artifacts);
        add(&mut spec.tools, tools);

        let earlier = spec.publish.take();
        let mode = publish.or(earlier.as_ref().map(|publish| publish.mode));
        require!(
            mode.is_some() || (base.is_none() && !allow_unpushed),
            [base, allow_unpushed, publish],
            "{base} and {allow_unpushed} are for a job with {publish}"
        );
        let mut pull_request =
            earlier.as_ref().map(|publish| publish.pull_request.clone()).unwrap_or_default();
        pull_request.draft = draft || (pull_request.draft && !auto_merge);
        pull_request.auto_merge |= auto_merge;
        add(&mut pull_request.reviewers, pr_reviewers);
        add(&mut pull_request.labels, pr_labels);
        require!(
            mode.is_some() || pull_request == PullOptions::default(),
            [publish],
            "the job has no pull request; give {publish} pr"
        );
        let allow_unpushed = allow_unpushed || earlier.as_ref().is_some_and(|publish| publish.allow_unpushed);
        let spec = JobSpec {
            publish: mode.map(|mode| Publish {
                mode,
                base: base.or(earlier.and_then(|publish| publish.base)),
                allow_unpushed,
                pull_request,
            }),
            isolation: isolation.unwrap_or(spec.isolation),
            image: image.or(spec.image),
            node: node.or(spec.node),
            millicpus: cpus.or(spec.millicpus),
            memory_bytes: memory.or(spec.memory_bytes),
            timeout_ms: timeout.map(milliseconds).or(spec.timeout_ms),
            stall_ms: stall.map(milliseconds).or(spec.stall_ms),
            answer_timeout_ms: answer_timeout.map(milliseconds).or(spec.answer_timeout_ms),
            priority: priority.unwrap_or(spec.priority),
            retries: retries.unwrap_or(spec.retries),
            fix: fix.or(spec.fix),
            max_cost: max_cost.or(spec.max_cost),
            max_tokens: max_tokens.or(spec.max_tokens),
            ..spec
        };
        // This holds it to the bounds of the wire too.
        muster_proto::v1::JobSpec::from(spec).try_into()
    }
}
