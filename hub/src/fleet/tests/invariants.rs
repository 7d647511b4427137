//! What must hold after every step of a scenario.

use super::*;

impl World {
    pub(super) fn check_placement(&self, record: &JobRecord) {
        let (job, posture) = (&record.job, record.job.posture.unwrap());
        let node = self.node_of(record);
        assert!(node.takes_work() && node.suits(record), "a job went to a node that may not have it");
        let unconfined = job.spec.isolation == Isolation::Host;
        assert_eq!(
            posture,
            if unconfined { node.machine.posture.unconfined() } else { node.machine.posture }
        );
        assert!(record.cancelled_by.is_none(), "a cancelled job was started");
        let runs = self.runs.iter().filter(|(attempt, _)| attempt.job == job.id).count();
        assert!(runs as u32 <= 1 + job.spec.retries, "a job ran more often than its owner allowed");
        if has_agent(record) {
            self.check_agent_start();
            let is_overtaken = |parked: &JobRecord| {
                parked.job.node == job.node && parked.needs().demand == record.needs().demand
            };
            assert!(!self.due().any(is_overtaken), "a queued job overtook a parked one");
        }
        if let Some(earlier) = job.spec.after.as_ref().filter(|_| self.waited.contains(&job.id)) {
            assert_eq!(self.saved_jobs[earlier].job.state, JobState::Succeeded);
        }
        for waiting in self.queued() {
            assert!(
                waiting.needs() != record.needs() || waiting.sequence > record.sequence,
                "a job jumped its queue"
            );
            let would_have_fitted = node.suits(waiting) && waiting.needs().demand == record.needs().demand;
            assert!(
                !would_have_fitted || waiting.job.spec.priority <= job.spec.priority,
                "priority was passed over"
            );
        }
    }

    pub(super) fn check_books(&self) {
        assert_eq!(
            self.fleet.queue.jobs(),
            self.fleet.jobs.values().filter(|record| record.job.state == JobState::Queued).count()
        );
        for node in &self.nodes {
            let assigned =
                self.saved_jobs.values().filter(|record| record.assigned_node() == Some(&node.name));
            let assigned = assigned.filter(|record| record.job.progress.parked_until.is_none());
            let used = assigned.fold(Resources::default(), |sum, record| sum.plus(record.needs().demand));
            assert!(node.machine.size.covers(used), "a node is overbooked");
            assert_eq!(self.fleet.scheduler.used(&node.name), used);
            // Room may stand empty only while it is kept for a job that needs more of it.
            let free = node.machine.size.minus(used);
            let mut parked =
                self.due().filter(|record| record.job.node.as_ref() == Some(&node.name)).peekable();
            if parked.peek().is_some() {
                let is_full = parked.any(|record| !free.covers(record.needs().demand));
                assert!(is_full || self.is_closed_to_agents(), "a job stays parked for no reason");
                continue;
            }
            let suited = || self.queued().filter(|record| node.takes_work() && node.suits(record));
            let is_held = |record: &JobRecord| {
                record.needs().has_agent && self.is_budget_of_team_spent(record.job.team.as_ref())
            };
            for idle in suited().filter(|record| free.covers(record.needs().demand) && !is_held(record)) {
                let asks_for_room =
                    |other: &JobRecord| other.job.spec.millicpus.or(other.job.spec.memory_bytes).is_some();
                let is_kept_for = |other: &JobRecord| {
                    other.job.spec.priority >= idle.job.spec.priority
                        && asks_for_room(other)
                        && !free.covers(other.needs().demand)
                };
                assert!(suited().any(is_kept_for), "a job waits while a node has room for it");
            }
        }
    }

    /// Those that wait for nothing but a node.
    fn queued(&self) -> impl Iterator<Item = &JobRecord> {
        let is_closed = self.is_closed_to_agents();
        let queued = self.saved_jobs.values().filter(|record| record.job.state == JobState::Queued);
        queued.filter(move |record| !(record.is_waiting || (is_closed && has_agent(record))))
    }

    fn running_agents(&self) -> usize {
        let all = self.saved_jobs.values();
        all.filter(|record| record.job.state == JobState::Running && has_agent(record)).count()
    }

    /// The parked jobs whose time has come, and whose nodes could go on with them.
    fn due(&self) -> impl Iterator<Item = &JobRecord> {
        self.saved_jobs.values().filter(|record| {
            record.job.paused_until().is_some_and(|until| until <= self.now)
                && record.cancelled_by.is_none()
                && self.node_of(record).is_sound()
        })
    }

    fn node_of(&self, record: &JobRecord) -> &SimulatedNode {
        self.nodes.iter().find(|node| Some(&node.name) == record.job.node.as_ref()).unwrap()
    }

    fn is_budget_spent(&self) -> bool {
        self.settings.daily_budget.is_some_and(|budget| self.dollars_today() >= budget)
    }

    fn is_budget_of_team_spent(&self, team: Option<&Name>) -> bool {
        team.is_some()
            && self
                .fleet
                .daily_budget(team)
                .is_some_and(|budget| self.fleet.spent_today(team, self.now) >= budget)
    }

    fn dollars_today(&self) -> Money {
        dollars(self.tokens_by_day.get(&(self.now.as_second() / DAY)).copied().unwrap_or(0))
    }

    fn is_closed_to_agents(&self) -> bool {
        let taken = self.running_agents() + self.due().count();
        self.is_budget_spent() || self.settings.max_agents.is_some_and(|most| taken >= most as usize)
    }

    fn check_agent_start(&self) {
        assert!(!self.is_budget_spent(), "an agent started with no budget");
        assert!(self.settings.max_agents.is_none_or(|most| self.running_agents() <= most as usize));
    }

    pub(super) fn check_waking(&self, before: &JobRecord, record: &JobRecord) {
        assert!(before.job.paused_until().unwrap() <= self.now, "a park ended early");
        assert_eq!((before.attempt(), &before.job.node), (record.attempt(), &record.job.node));
        assert_eq!(record.parks_over(), record.job.progress.parks);
        assert!(self.node_of(record).is_sound() && record.cancelled_by.is_none());
        self.check_agent_start();
    }

    pub(super) fn check_jobs(&self) {
        assert_eq!(self.fleet.spent_today(None, self.now), self.dollars_today());
        for record @ JobRecord { job, .. } in self.saved_jobs.values() {
            let used = self.tokens_by_job.get(&job.id).copied().unwrap_or(0);
            let booked = record.spending.bookings.iter().filter_map(|booking| booking.cost);
            assert_eq!(booked.fold(Money(0), |sum, cost| sum + cost), dollars(used));
            assert_eq!(job.cost.unwrap_or_default(), dollars(used));
            if let Some(until) =
                job.paused_until().filter(|until| *until > self.now && record.cancelled_by.is_none())
            {
                assert!(self.fleet.next_deadline().unwrap() <= until, "nothing would end a park");
            }
            if job.state == JobState::Running {
                let is_at_work = job.progress.runs.iter().any(|run| run.finished_at.is_none());
                let is_halted = record.spending.halt.is_some();
                let is_spent = self.is_budget_spent() || self.is_budget_of_team_spent(job.team.as_ref());
                assert!(if is_spent { is_halted || !is_at_work } else { !is_halted });
            }
            if let Some(awaited) = record.awaited().filter(|_| record.is_active()) {
                assert!(
                    !self.saved_jobs[awaited].job.state.has_ended(),
                    "a job waits for one that has ended"
                );
            }
        }
    }
}
