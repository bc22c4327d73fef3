//! Whether an advertised address leads to its own broker.
//!
//! From ApiVersions v5 on (KIP-1242) the handshake has asked that. An older broker gives its id
//! away in one place: it refuses to describe the settings of any broker but itself, and names
//! itself in the refusal.

use crate::{
    network::{Connection, NodeApiVersions, SendOptions, symptoms},
    protocol::messages::{
        ApiVersionsRequest, DescribeConfigsRequest,
        describe_configs_request::DescribeConfigsResource,
    },
    security::Failure,
};

const BROKER_RESOURCE: i8 = 4;

/// Apache's refusal goes on as in "1 or empty string, but received 2".
const REFUSAL: &str = "Unexpected broker id, expected ";

/// Any other outcome, such as CLUSTER_AUTHORIZATION_FAILED, says nothing against the address.
pub(super) async fn check(
    connection: &Connection,
    versions: &NodeApiVersions,
    expected: i32,
) -> Result<(), Failure> {
    if versions.best::<ApiVersionsRequest>() >= Some(5) {
        return Ok(());
    }
    let resource = DescribeConfigsResource {
        resource_type: BROKER_RESOURCE,
        resource_name: expected.to_string(),
        configuration_keys: Some(vec!["broker.id".into()]),
    };
    let request = DescribeConfigsRequest {
        resources: vec![resource],
        ..Default::default()
    };
    let Ok(reply) = connection.call(&request, SendOptions::default()).await else {
        return Ok(());
    };
    match reply
        .results
        .iter()
        .find_map(|result| id_in_refusal(result.error_message.as_deref()?))
    {
        Some(theirs) if theirs != expected => Err(symptoms::other_broker(theirs, expected)),
        _ => Ok(()),
    }
}

fn id_in_refusal(message: &str) -> Option<i32> {
    message
        .split_once(REFUSAL)?
        .1
        .split(' ')
        .next()?
        .parse()
        .ok()
}
