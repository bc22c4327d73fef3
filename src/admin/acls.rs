//! Access control lists (KIP-140, KIP-290).

use std::{collections::BTreeSet, fmt};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change},
    wire_enum::wire_enum,
};
use crate::{
    error::{Error, ErrorKind, Result},
    network::ItemResults,
    protocol::messages::{
        CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, DescribeAclsResponse,
        create_acls_request::AclCreation, delete_acls_request::DeleteAclsFilter,
    },
};

/// In a filter, any resource type, pattern type, operation or permission.
const ANY: i8 = 1;
/// The pattern type of a filter for whatever applies to a name.
const MATCH: i8 = 2;

wire_enum! {
    /// The kind of thing that an ACL guards.
    ResourceType {
        /// A topic.
        Topic = 2 "TOPIC",
        /// A group of any type.
        Group = 3 "GROUP",
        /// The cluster.
        Cluster = 4 "CLUSTER",
        /// A transactional id.
        TransactionalId = 5 "TRANSACTIONAL_ID",
        /// A delegation token.
        DelegationToken = 6 "DELEGATION_TOKEN",
        /// A user, for whom tokens may be made.
        User = 7 "USER",
    }

    /// How the name in an ACL is compared with that of a resource.
    PatternType {
        /// The names are equal, or the ACL's is `*`.
        Literal = 3 "LITERAL",
        /// The resource's name starts with the ACL's.
        Prefixed = 4 "PREFIXED",
    }

    /// What an ACL allows or denies.
    AclOperation {
        /// Every operation.
        All = 2 "ALL",
        /// Consuming from a topic, or joining and committing in a group.
        Read = 3 "READ",
        /// Producing to a topic, or using a transactional id.
        Write = 4 "WRITE",
        /// Creating topics.
        Create = 5 "CREATE",
        /// Deleting topics, records and groups.
        Delete = 6 "DELETE",
        /// Adding partitions, and changing the cluster's ACLs, users and replicas.
        Alter = 7 "ALTER",
        /// Looking a resource up.
        Describe = 8 "DESCRIBE",
        /// What brokers do among themselves.
        ClusterAction = 9 "CLUSTER_ACTION",
        /// Reading settings and quotas.
        DescribeConfigs = 10 "DESCRIBE_CONFIGS",
        /// Changing settings and quotas.
        AlterConfigs = 11 "ALTER_CONFIGS",
        /// Producing with idempotence, before Kafka 2.8.
        IdempotentWrite = 12 "IDEMPOTENT_WRITE",
        /// Making delegation tokens for a user.
        CreateTokens = 13 "CREATE_TOKENS",
        /// Listing a user's delegation tokens.
        DescribeTokens = 14 "DESCRIBE_TOKENS",
        /// Preparing transactions (KIP-939).
        TwoPhaseCommit = 15 "TWO_PHASE_COMMIT",
    }

    /// Whether an ACL allows or denies.
    #[doc(alias = "AclPermissionType")]
    AclPermission {
        /// It denies, whatever others allow.
        Deny = 2 "DENY",
        /// It allows.
        Allow = 3 "ALLOW",
    }
}

/// The resources that an ACL is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourcePattern {
    resource_type: ResourceType,
    name: String,
    pattern_type: PatternType,
}

impl ResourcePattern {
    /// The resource of this name. `*` is every resource of the type.
    pub fn literal(resource_type: ResourceType, name: impl Into<String>) -> Self {
        Self {
            resource_type,
            name: name.into(),
            pattern_type: PatternType::Literal,
        }
    }

    /// Every resource whose name starts with `prefix`.
    pub fn prefixed(resource_type: ResourceType, prefix: impl Into<String>) -> Self {
        Self {
            pattern_type: PatternType::Prefixed,
            ..Self::literal(resource_type, prefix)
        }
    }

    /// The cluster itself.
    pub fn cluster() -> Self {
        Self::literal(ResourceType::Cluster, "kafka-cluster")
    }

    /// The kind of resource.
    pub fn resource_type(&self) -> ResourceType {
        self.resource_type
    }

    /// The name or the prefix.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How the name is compared.
    pub fn pattern_type(&self) -> PatternType {
        self.pattern_type
    }
}

/// One rule: a principal, from a host, may or may not do an operation on some resources.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias("AclBinding", "AccessControlEntry"))]
pub struct Acl {
    resource: ResourcePattern,
    principal: String,
    host: String,
    operation: AclOperation,
    permission: AclPermission,
}

impl Acl {
    /// Allows a principal, such as `User:billing`, from any host.
    pub fn allow(
        principal: impl Into<String>,
        operation: AclOperation,
        resource: ResourcePattern,
    ) -> Self {
        Self {
            resource,
            principal: principal.into(),
            host: "*".into(),
            operation,
            permission: AclPermission::Allow,
        }
    }

    /// Denies a principal, from any host.
    pub fn deny(
        principal: impl Into<String>,
        operation: AclOperation,
        resource: ResourcePattern,
    ) -> Self {
        Self {
            permission: AclPermission::Deny,
            ..Self::allow(principal, operation, resource)
        }
    }

    /// Makes it hold only for clients at this IP address.
    #[must_use]
    pub fn with_host(self, host: impl Into<String>) -> Self {
        Self {
            host: host.into(),
            ..self
        }
    }

    /// What it is about.
    pub fn resource(&self) -> &ResourcePattern {
        &self.resource
    }

    /// Whom it is for. `User:*` is everybody.
    pub fn principal(&self) -> &str {
        &self.principal
    }

    /// The client's IP address, or `*`.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// What it allows or denies.
    pub fn operation(&self) -> AclOperation {
        self.operation
    }

    /// Whether it allows or denies.
    pub fn permission(&self) -> AclPermission {
        self.permission
    }

    /// A broker drops the connection over a request with an unknown code.
    fn check_known(&self) -> Result<()> {
        let codes = [
            self.resource.resource_type as i8,
            self.resource.pattern_type as i8,
            self.operation as i8,
            self.permission as i8,
        ];
        if codes.contains(&0) {
            let message = format!("the ACL {self} has a part that this release does not know");
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        Ok(())
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resource = &self.resource;
        write!(
            f,
            "{} {} from {} to {} {} {} {}",
            self.permission,
            self.principal,
            self.host,
            self.operation,
            resource.pattern_type,
            resource.resource_type,
            resource.name
        )
    }
}

/// Which ACLs to list. Each setter narrows it.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "AclBindingFilter")]
pub struct AclFilter(DescribeAclsRequest);

impl AclFilter {
    /// Every ACL.
    pub fn any() -> Self {
        Self(DescribeAclsRequest {
            resource_type_filter: ANY,
            resource_name_filter: None,
            pattern_type_filter: ANY,
            principal_filter: None,
            host_filter: None,
            operation: ANY,
            permission_type: ANY,
        })
    }

    /// Those that were made for exactly this pattern.
    pub fn resource(mut self, resource: ResourcePattern) -> Self {
        self.0.resource_type_filter = resource.resource_type as i8;
        self.0.resource_name_filter = Some(resource.name);
        self.0.pattern_type_filter = resource.pattern_type as i8;
        self
    }

    /// Those that decide about the resource of this name: by the name, by a prefix, or by `*`.
    pub fn applying_to(self, resource_type: ResourceType, name: impl Into<String>) -> Self {
        let mut filter = self.resource(ResourcePattern::literal(resource_type, name));
        filter.0.pattern_type_filter = MATCH;
        filter
    }

    /// Those that name exactly this principal.
    pub fn principal(mut self, principal: impl Into<String>) -> Self {
        self.0.principal_filter = Some(principal.into());
        self
    }
}

impl Admin {
    /// The ACLs that match, in order.
    ///
    /// # Errors
    /// A cluster without an authorizer gives the code `SECURITY_DISABLED`.
    #[doc(alias = "describeAcls")]
    pub async fn describe_acls(&self, filter: &AclFilter) -> Result<Vec<Acl>> {
        if filter.0.resource_type_filter == 0 {
            let message = "cannot list the ACLs of an unknown resource type";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        let call = &AdminCall::new(self);
        let list = || async { read_acls(call.ask_any(&filter.0).await?) };
        let acls = call.retry("cannot list the ACLs", list).await?;
        Ok(acls.into_iter().collect())
    }

    /// Creates ACLs. One that exists is no error.
    #[doc(alias = "createAcls")]
    pub async fn create_acls(&self, acls: impl IntoIterator<Item = Acl>) -> Outcomes<Acl, ()> {
        let call = &AdminCall::new(self);
        let create = |acls: Vec<Acl>| async move {
            let rows = acls.iter().map(|acl| AclCreation {
                resource_type: acl.resource.resource_type as i8,
                resource_name: acl.resource.name.clone(),
                resource_pattern_type: acl.resource.pattern_type as i8,
                principal: acl.principal.clone(),
                host: acl.host.clone(),
                operation: acl.operation as i8,
                permission_type: acl.permission as i8,
            });
            let request = CreateAclsRequest {
                creations: rows.collect(),
            };
            let reply = call.ask_controller(&request).await?;
            let mut results = Vec::new();
            for (acl, row) in acls.into_iter().zip(reply.results) {
                let action = format_args!("cannot create the ACL {acl}");
                let result = check_change(row.error_code, row.error_message, action);
                results.push((acl, result));
            }
            Ok(results)
        };
        call.change_acls(acls.into_iter().collect(), true, create)
            .await
    }

    /// Deletes exactly these ACLs, and says of each whether it was there. To delete by a filter,
    /// pass what [`describe_acls`](Self::describe_acls) gives, so that no slip deletes them all.
    ///
    /// An ACL that a try with a lost reply has deleted counts as not there.
    #[doc(alias = "deleteAcls")]
    pub async fn delete_acls(&self, acls: impl IntoIterator<Item = Acl>) -> Outcomes<Acl, bool> {
        let call = &AdminCall::new(self);
        let delete = |acls: Vec<Acl>| async move {
            let rows = acls.iter().map(|acl| DeleteAclsFilter {
                resource_type_filter: acl.resource.resource_type as i8,
                resource_name_filter: Some(acl.resource.name.clone()),
                pattern_type_filter: acl.resource.pattern_type as i8,
                principal_filter: Some(acl.principal.clone()),
                host_filter: Some(acl.host.clone()),
                operation: acl.operation as i8,
                permission_type: acl.permission as i8,
            });
            let request = DeleteAclsRequest {
                filters: rows.collect(),
            };
            let reply = call.ask_controller(&request).await?;
            let mut results = Vec::new();
            for (acl, row) in acls.into_iter().zip(reply.filter_results) {
                let action = format!("cannot delete the ACL {acl}");
                let was_there = !row.matching_acls.is_empty();
                let mut result = check_change(row.error_code, row.error_message, &action);
                for found in row.matching_acls {
                    let deleted = check_change(found.error_code, found.error_message, &action);
                    result = result.and(deleted);
                }
                results.push((acl, result.map(|()| was_there)));
            }
            Ok(results)
        };
        call.change_acls(acls.into_iter().collect(), false, delete)
            .await
    }
}

impl AdminCall<'_> {
    /// Runs `attempt` with retries, and waits until each broker has the ACLs or lacks them.
    async fn change_acls<V, F>(
        &self,
        acls: BTreeSet<Acl>,
        must_exist: bool,
        attempt: impl Fn(Vec<Acl>) -> F,
    ) -> Outcomes<Acl, V>
    where
        F: Future<Output = Result<ItemResults<Acl, V>>>,
    {
        let outcomes = self.retry_valid(acls, Acl::check_known, attempt).await;
        let changed = &Vec::from_iter(outcomes.values().map(|(acl, _)| acl.clone()));
        // One ACL's principal keeps the listing short. Brokers apply a request's ACLs together.
        let shows_changes = |broker| async move {
            let Some(last) = changed.last() else {
                return Ok(true);
            };
            let filter = AclFilter::any().principal(&last.principal);
            let listed = read_acls(self.ask(broker, &filter.0).await?)?;
            let mut sample = changed.iter().filter(|acl| acl.principal == last.principal);
            Ok(sample.all(|acl| listed.contains(acl) == must_exist))
        };
        self.await_brokers(&outcomes, shows_changes).await;
        outcomes
    }
}

fn read_acls(reply: DescribeAclsResponse) -> Result<BTreeSet<Acl>> {
    check(
        reply.error_code,
        reply.error_message,
        "cannot list the ACLs",
    )?;
    let mut acls = BTreeSet::new();
    for listed in reply.resources {
        let resource = ResourcePattern {
            resource_type: ResourceType::from_code(listed.resource_type),
            name: listed.resource_name,
            pattern_type: PatternType::from_code(listed.pattern_type),
        };
        acls.extend(listed.acls.into_iter().map(|entry| Acl {
            resource: resource.clone(),
            principal: entry.principal,
            host: entry.host,
            operation: AclOperation::from_code(entry.operation),
            permission: AclPermission::from_code(entry.permission_type),
        }));
    }
    Ok(acls)
}
