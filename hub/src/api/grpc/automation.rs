//! The services for triggers and campaigns.

use super::service;
use crate::automation::Change;
use muster_common::base::wire;
use muster_common::config::job_file::Options;
use muster_proto::v1::*;

fn read(file: &Option<JobFile>) -> muster_common::Result<Options> {
    let JobFile { name, content } = wire::required(file.as_ref(), "file")?;
    Options::read(name, content)
}

service!(triggers_server::Triggers, |hub, caller| {
    fn add(request: AddTriggerRequest) -> Trigger = {
        let options = read(&request.file);
        hub.automations.add_trigger(caller, request, options).await?
    };
    fn list(_: ListTriggersRequest) -> ListTriggersResponse = ListTriggersResponse { triggers: hub.automations.triggers(caller).await? };
    fn pause(request: AutomationRequest) -> Trigger = hub.automations.change_trigger(caller, &request.name, Change::Pause).await?;
    fn resume(request: AutomationRequest) -> Trigger =
        hub.automations.change_trigger(caller, &request.name, Change::Resume(request.budget)).await?;
    fn remove(request: AutomationRequest) -> RemoveTriggerResponse =
        hub.automations.change_trigger(caller, &request.name, Change::Remove).await.map(|_| RemoveTriggerResponse {})?;
});

service!(campaigns_server::Campaigns, |hub, caller| {
    fn start(request: StartCampaignRequest) -> Campaign = {
        let options = read(&request.file);
        hub.automations.start_campaign(caller, request, options).await?
    };
    fn list(_: ListCampaignsRequest) -> ListCampaignsResponse =
        ListCampaignsResponse { campaigns: hub.automations.campaigns(caller).await? };
    fn get(request: AutomationRequest) -> Campaign = hub.automations.campaign(caller, &request.name).await?;
    fn pause(request: AutomationRequest) -> Campaign = hub.automations.change_campaign(caller, &request.name, Change::Pause).await?;
    fn resume(request: AutomationRequest) -> Campaign =
        hub.automations.change_campaign(caller, &request.name, Change::Resume(request.budget)).await?;
    fn cancel(request: AutomationRequest) -> Campaign = hub.automations.change_campaign(caller, &request.name, Change::Cancel).await?;
    fn remove(request: AutomationRequest) -> RemoveCampaignResponse =
        hub.automations.change_campaign(caller, &request.name, Change::Remove).await.map(|_| RemoveCampaignResponse {})?;
});
