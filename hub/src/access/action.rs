//! Everything that a caller can ask of the hub, with the right that each takes.

use muster_common::fleet::role::Role;

/// Who, beside the admins, may act on a job or a schedule. Each circle includes those below it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Circle {
    /// Also whoever was granted `--all-repositories`.
    Readers,
    /// Also the people on its repository's list, and the submitters of its team.
    Team,
    /// Also the admins of its team. An action that takes the admin role is open to them within their team, so its
    /// operation must ask about the team too.
    Admins,
    Owner,
}

macro_rules! actions {
    ($($(#[$meta:meta])* $action:ident: $name:literal, $role:ident, $circle:ident;)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Action {
            $($(#[$meta])* $action),+
        }

        impl Action {
            /// Its name in the audit log.
            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$action => $name),+ }
            }

            pub(super) fn least_role(self) -> Role {
                match self { $(Self::$action => Role::$role),+ }
            }

            pub(super) fn circle(self) -> Circle {
                match self { $(Self::$action => Circle::$circle),+ }
            }
        }
    };
}

actions! {
    ReadJob: "job.read", Viewer, Readers;
    /// A result in which a secret was found.
    ReadResultWithSecret: "job.read_held", Submitter, Owner;
    PullJob: "job.pull", Viewer, Readers;
    /// Tell the hub that a result is safe elsewhere, so that it may be freed.
    ReleaseResult: "job.release", Viewer, Owner;
    SubmitJob: "job.submit", Submitter, Team;
    RetryJob: "job.retry", Submitter, Team;
    ContinueJob: "job.continue", Submitter, Team;
    /// Have a job's `--env` values in a job that retries or continues it.
    ReuseVariables: "job.reuse_variables", Submitter, Owner;
    ApproveJob: "job.approve", Submitter, Team;
    /// Approve a protected path in one's own work.
    ApproveAlone: "job.approve_alone", Admin, Owner;
    PublishJob: "job.publish", Submitter, Admins;
    CancelJob: "job.cancel", Submitter, Admins;
    /// Its agent has the submitter's variables and secrets, so a teammate may not direct it.
    SayToJob: "job.say", Submitter, Owner;
    AnswerJob: "job.answer", Submitter, Owner;
    RemoveJob: "job.remove", Submitter, Admins;
    /// Take an entry out of the inbox.
    DismissJob: "inbox.dismiss", Submitter, Team;
    RejectJob: "job.reject", Submitter, Team;
    AllowEgress: "job.allow_egress", Submitter, Owner;
    OpenShell: "job.shell", Submitter, Owner;

    ReadSchedule: "schedule.read", Viewer, Readers;
    /// An error may quote from the repository.
    ReadScheduleError: "schedule.read_error", Viewer, Admins;
    AddSchedule: "schedule.add", Submitter, Owner;
    RemoveSchedule: "schedule.remove", Submitter, Admins;

    /// A trigger or a campaign.
    ReadAutomation: "automation.read", Viewer, Readers;
    AddTrigger: "trigger.add", Submitter, Owner;
    PauseTrigger: "trigger.pause", Submitter, Admins;
    ResumeTrigger: "trigger.resume", Submitter, Admins;
    RemoveTrigger: "trigger.remove", Submitter, Admins;
    StartCampaign: "campaign.start", Submitter, Owner;
    PauseCampaign: "campaign.pause", Submitter, Admins;
    ResumeCampaign: "campaign.resume", Submitter, Admins;
    CancelCampaign: "campaign.cancel", Submitter, Admins;
    RemoveCampaign: "campaign.remove", Submitter, Admins;

    ReadRepository: "repository.read", Viewer, Team;
    UseRepository: "repository.use", Submitter, Team;
    FetchRepository: "repository.fetch", Submitter, Team;
    RemoveRepository: "repository.remove", Submitter, Admins;
    SetRepository: "repository.set", Admin, Admins;

    /// The nodes, the policy and the names of secrets.
    ReadFleet: "fleet.read", Viewer, Readers;
    DiagnoseNode: "node.diagnose", Submitter, Readers;
    DrainNode: "node.drain", Admin, Admins;
    MoveJobs: "node.move_jobs", Admin, Admins;
    ResumeNode: "node.resume", Admin, Admins;
    RevokeNode: "node.revoke", Admin, Admins;
    CollectGarbage: "hub.gc", Admin, Owner;
    ReportWorkbench: "workbench.report", Submitter, Owner;
    /// What a node asks about the attempts that it was given.
    RunAttempts: "node.run", Node, Owner;
    CheckNode: "node.check", Node, Owner;
    JoinFleet: "node.join", Node, Owner;
    LeaveFleet: "node.leave", Node, Owner;

    OpenConsole: "user.sign_in_link", Viewer, Owner;
    LogIn: "user.login", Viewer, Owner;
    LogOut: "user.logout", Viewer, Owner;
    ConfirmDevice: "user.confirm_device", Viewer, Owner;
    /// The provider gives somebody another role or other teams.
    ChangeRights: "user.change_rights", Viewer, Owner;
    /// The provider no longer vouches for somebody.
    Lapse: "user.lapse", Viewer, Owner;
    ListApiTokens: "api_token.list", Viewer, Owner;
    CreateApiToken: "api_token.create", Viewer, Owner;
    RevokeOwnApiToken: "api_token.revoke", Viewer, Owner;
    RevokeAnyApiToken: "api_token.revoke", Admin, Owner;

    ReadTeam: "team.read", Viewer, Readers;
    CreateTeam: "team.create", Admin, Owner;
    SetTeam: "team.set", Admin, Owner;
    RemoveTeam: "team.remove", Admin, Owner;
    AddMembers: "team.add_members", Admin, Admins;
    RemoveMembers: "team.remove_members", Admin, Admins;
    ReadAudit: "audit.read", Admin, Admins;

    /// People, tokens, forges and webhooks.
    ReadAdministration: "hub.read", Admin, Owner;
    CreateToken: "token.create", Admin, Owner;
    RevokeToken: "token.revoke", Admin, Owner;
    RevokeUser: "user.revoke", Admin, Owner;
    AllowUser: "user.allow", Admin, Owner;
    SetGroup: "policy.set_group", Admin, Owner;
    SetCeiling: "policy.set_ceiling", Admin, Owner;
    SetContext: "context.set", Admin, Admins;
    RemoveContext: "context.remove", Admin, Admins;
    SetSecret: "secret.set", Admin, Admins;
    RemoveSecret: "secret.remove", Admin, Admins;
    AddForge: "forge.add", Admin, Owner;
    RemoveForge: "forge.remove", Admin, Owner;
    AddWebhook: "webhook.add", Admin, Owner;
    AddOwnWebhook: "webhook.add", Submitter, Owner;
    /// Only an admin finds a webhook that is not their own.
    RemoveWebhook: "webhook.remove", Submitter, Owner;
    TestWebhook: "webhook.test", Submitter, Owner;
}
