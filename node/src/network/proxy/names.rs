//! The sandbox's name server. It gives each name an address of its own, and asks nobody, so DNS carries nothing out.
//! The rules are applied when a program connects to that address.

use super::Proxy;
use crate::base::sandbox_dir::{HOST_NAME, NAME_SERVER};
use anyhow::{Context, Result};
use muster_common::base::keys::sha256;
use muster_common::network::Host;
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

const FIRST_ADDRESS: u32 = Ipv4Addr::new(127, 64, 0, 0).to_bits();
const ADDRESSES: u32 = 1 << 22;
const MAX_NAMES: usize = 20_000;
const TIME_TO_LIVE: u32 = 3600;

#[derive(Default)]
pub(super) struct Names(Mutex<HashMap<Ipv4Addr, String>>);

impl Names {
    /// A name has the same address in every step, so that what a step wrote down about it still holds.
    fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        let (mut names, [a, b, c, d, ..]) = (self.0.lock(), sha256(name.as_bytes()));
        let candidates = (0..ADDRESSES)
            .map(|step| FIRST_ADDRESS + u32::from_be_bytes([a, b, c, d]).wrapping_add(step) % ADDRESSES);
        let address = candidates
            .map(Ipv4Addr::from_bits)
            .find(|address| names.get(address).is_none_or(|known| known == name))?;
        let has_room = names.len() < MAX_NAMES || names.contains_key(&address);
        has_room.then(|| names.insert(address, name.to_owned())).map(|_| address)
    }

    pub(super) fn name_at(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        self.0.lock().get(&address).cloned()
    }
}

impl Proxy {
    /// Whether the name means the sandbox itself.
    pub(super) fn is_own_name(&self, name: &str) -> bool {
        let own = ["localhost", HOST_NAME].into_iter().chain(self.config.services.iter().map(String::as_str));
        name.ends_with(".localhost") || own.into_iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    /// `None` for a name that cannot exist.
    fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        match Host::parse(name)? {
            Host::Name(name) if self.is_own_name(&name) => Some(Ipv4Addr::LOCALHOST),
            Host::Name(name)
                if ![Some("invalid"), Some("arpa")].contains(&name.rsplit('.').next())
                    || name.ends_with(".home.arpa") =>
            {
                self.names.address_of(&name)
            }
            _ => None,
        }
    }

    fn answer_lookup(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let (question, mut reply) = (query.questions.first()?, Packet::new_reply(query.id()));
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        match self.address_of(&question.qname.to_string()) {
            Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    TIME_TO_LIVE,
                    RData::A(address.into()),
                ));
            }
            Some(_) => {}
            None => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(question.clone());
        reply.build_bytes_vec_compressed().ok()
    }
}

pub(super) async fn serve(proxy: Arc<Proxy>, socket: tokio::net::UdpSocket) {
    let mut query = [0; 1500];
    loop {
        if let Ok((length, asker)) = socket.recv_from(&mut query).await
            && let Some(reply) = proxy.answer_lookup(&query[..length])
        {
            let _ = socket.send_to(&reply, asker).await;
        }
    }
}

/// For the canary, which cannot rely on the resolver of the image that it runs in.
pub(crate) fn ask_name_server(name: &str) -> Result<Ipv4Addr> {
    let (mut query, mut reply) = (Packet::new_query(1), [0; 512]);
    query.questions.push(Question::new(Name::new(name)?, TYPE::A.into(), CLASS::IN.into(), false));
    let socket = std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    socket.connect((NAME_SERVER, 53))?;
    socket.send(&query.build_bytes_vec()?)?;
    let length = socket.recv(&mut reply)?;
    let address = |record: &ResourceRecord<'_>| match &record.rdata {
        RData::A(found) => Some(Ipv4Addr::from_bits(found.address)),
        _ => None,
    };
    Packet::parse(&reply[..length])?.answers.iter().find_map(address).context("the name has no address")
}
