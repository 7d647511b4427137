//! Speaking to the hub directly, with a machine's own credentials.

use crate::lab::Machine;
use muster_common::base::files::StateFile;
use muster_common::client::connect;
use muster_common::client::credentials::Credentials;
use tonic::transport::Channel;

pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async {
        tokio::time::timeout(crate::lab::TIMEOUT, work).await.expect("the hub did not answer")
    })
}

pub(crate) fn login(machine: &Machine) -> Credentials {
    Credentials::load(&machine.home().login_file()).unwrap().unwrap()
}

pub(crate) fn identity(machine: &Machine) -> Credentials {
    muster_node::Identity::load(&machine.home()).unwrap().unwrap().credentials
}

/// Each call of the protocol, as `Service/Method`, with the name of its request's first field.
pub(crate) fn calls() -> Vec<(String, String)> {
    let files =
        <prost_types::FileDescriptorSet as prost::Message>::decode(muster_proto::DESCRIPTORS).unwrap().file;
    let first_field = |input: &str| {
        let message = files
            .iter()
            .flat_map(|file| &file.message_type)
            .find(|message| input == format!(".muster.v1.{}", message.name()));
        message
            .unwrap()
            .field
            .iter()
            .find(|field| field.number() == 1)
            .map_or("", |field| field.name())
            .to_owned()
    };
    let services = files.iter().flat_map(|file| &file.service);
    services
        .flat_map(|service| {
            service
                .method
                .iter()
                .map(|call| (format!("{}/{}", service.name(), call.name()), first_field(call.input_type())))
        })
        .collect()
}

/// Makes any kind of call with one message, and returns the first answer. A `String` is a message with that first field.
pub(crate) async fn call(
    channel: Channel,
    name: &str,
    request: impl prost::Message + 'static,
) -> Result<(), tonic::Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let (path, codec) =
        (format!("/muster.v1.{name}").parse().unwrap(), tonic_prost::ProstCodec::<_, ()>::default());
    client.server_streaming(tonic::Request::new(request), path, codec).await.map(drop)
}

pub(crate) fn channel(credentials: &Credentials) -> Channel {
    connect::authenticated(credentials).unwrap()
}

#[track_caller]
pub(crate) fn code<T>(answer: Result<T, tonic::Status>) -> tonic::Code {
    answer.err().map_or(tonic::Code::Ok, |status| status.code())
}
