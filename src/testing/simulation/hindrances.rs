//! Which client a fault has held up, and when. Nothing else excuses a failure.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use support::history;

/// How long after a hindrance its effects may show: a session ends, or a request times out and is
/// sent again.
const AFTERMATH: Duration = Duration::from_secs(4);

/// One life of a client. Its `client.id` is the name, a dot and the process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClientId {
    pub name: String,
    pub process: u64,
}

/// What a fault keeps a client from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    /// Partitions and transactions. Calls may time out.
    Data,
    /// Its group too. It may lose its partitions and fail to commit.
    Group,
}

struct Hindrance {
    /// `None` stands for every client.
    client: Option<ClientId>,
    reach: Reach,
    during: Range<Duration>,
}

/// Times count from the start of the run.
#[derive(Default)]
pub(super) struct Hindrances {
    all: Vec<Hindrance>,
    /// The places in `all` of those that last until a client repeats a request, by that request's
    /// name.
    unanswered: BTreeMap<(ClientId, &'static str), usize>,
    /// The processes of each name, where they share a `group.instance.id`. A late join of one
    /// fences the next.
    static_members: BTreeMap<String, Vec<u64>>,
}

impl ClientId {
    pub fn parse(client_id: &str) -> Self {
        let (name, process) = client_id.rsplit_once('.').expect("a client id has a dot");
        Self {
            name: name.into(),
            process: process.parse().expect("a client id ends in a number"),
        }
    }
}

impl Hindrances {
    pub fn add(
        &mut self,
        client: Option<&ClientId>,
        reach: Reach,
        from: Duration,
        length: Duration,
    ) {
        let during = from..from.saturating_add(length).saturating_add(AFTERMATH);
        self.all.push(Hindrance {
            client: client.cloned(),
            reach,
            during,
        });
    }

    /// A join or a sync may take a whole rebalance, so a client waits that long for one that gets
    /// no reply.
    pub fn add_unanswered(&mut self, client: &ClientId, request: &'static str, from: Duration) {
        self.unanswered
            .insert((client.clone(), request), self.all.len());
        self.add(Some(client), Reach::Group, from, Duration::MAX);
    }

    pub fn end_unanswered(&mut self, client: &ClientId, request: &'static str, now: Duration) {
        if let Some(index) = self.unanswered.remove(&(client.clone(), request)) {
            self.all[index].during.end = now + AFTERMATH;
        }
    }

    pub fn add_static_member(&mut self, client: &ClientId) {
        self.static_members
            .entry(client.name.clone())
            .or_default()
            .push(client.process);
    }

    pub fn end_process(&mut self, client: &ClientId, now: Duration) {
        for (_, index) in self
            .unanswered
            .extract_if(.., |(waiting, _), _| waiting == client)
        {
            self.all[index].during.end = now + AFTERMATH;
        }
    }

    /// Whether a client that `is_meant` was hindered at some point of `span`.
    pub fn any(&self, span: Range<Duration>, is_meant: impl Fn(&ClientId) -> bool) -> bool {
        self.all.iter().any(|hindrance| {
            hindrance.during.start <= span.end
                && span.start < hindrance.during.end
                && hindrance.client.as_ref().is_none_or(&is_meant)
        })
    }

    pub fn of_groups(&self) -> Vec<history::Hindrance> {
        let mut found = Vec::new();
        for Hindrance { client, during, .. } in self
            .all
            .iter()
            .filter(|hindrance| hindrance.reach == Reach::Group)
        {
            let consumers = match client
                .as_ref()
                .and_then(|client| self.static_members.get(&client.name))
            {
                Some(processes) => processes.iter().copied().map(Some).collect(),
                None => vec![client.as_ref().map(|client| client.process)],
            };
            found.extend(consumers.into_iter().map(|consumer| history::Hindrance {
                consumer,
                during: during.clone(),
            }));
        }
        found
    }
}
