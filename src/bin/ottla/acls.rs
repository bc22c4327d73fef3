//! `ottla acls`.

use clap::{ArgGroup, Args, Subcommand};
use ottla::admin::{
    Acl, AclFilter, AclOperation, AclPermission, Admin, ResourcePattern, ResourceType,
};
use serde_json::{Value, json};

use crate::{Result, arguments::ExecuteArgs, output::Printer};

#[derive(Subcommand)]
pub enum AclsCommand {
    /// List every ACL, or those that match
    List {
        #[command(flatten)]
        rule: RuleArgs,
        /// Also those that apply to the named resources by a prefix or by `*`
        #[arg(long, requires = "resources", conflicts_with = "prefixed")]
        effective: bool,
    },
    /// Create an ACL for each principal, resource, host and operation
    #[command(group(ArgGroup::new("what").required(true).multiple(true).args(["operation", "producer", "consumer"])))]
    Create {
        #[command(flatten)]
        rule: RuleArgs,
        /// What a producer needs: Write, Describe and Create on topics, and Write and Describe on
        /// transactional ids
        #[arg(long, conflicts_with = "deny")]
        producer: bool,
        /// What a consumer needs: Read and Describe on topics, and Read on groups
        #[arg(long, conflicts_with = "deny")]
        consumer: bool,
    },
    /// Delete the ACLs that match. A dry run unless --execute
    #[command(group(ArgGroup::new("scope").required(true).multiple(true).args(["principal", "topic", "group", "transactional_id", "cluster"])))]
    Delete {
        #[command(flatten)]
        rule: RuleArgs,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("resources").multiple(true)))]
pub struct RuleArgs {
    /// A principal, such as User:billing
    #[arg(long, value_name = "TYPE:NAME", value_parser = principal)]
    principal: Vec<String>,
    /// A topic, or `*`
    #[arg(short, long, group = "resources")]
    topic: Vec<String>,
    /// A group, or `*`
    #[arg(short, long, group = "resources")]
    group: Vec<String>,
    /// A transactional id, or `*`
    #[arg(long, value_name = "ID", group = "resources")]
    transactional_id: Vec<String>,
    /// The cluster
    #[arg(long, group = "resources")]
    cluster: bool,
    /// The names are prefixes
    #[arg(long, requires = "resources")]
    prefixed: bool,
    /// An operation, such as Read, Write, Describe or All
    #[arg(long, value_delimiter = ',')]
    operation: Vec<AclOperation>,
    /// A client's IP address, or `*`, which a new ACL has by default
    #[arg(long, value_name = "ADDRESS")]
    host: Vec<String>,
    /// ACLs that deny
    #[arg(long)]
    deny: bool,
    /// ACLs that allow, as a new one does by default
    #[arg(long, conflicts_with = "deny")]
    allow: bool,
}

const COLUMNS: [&str; 7] = [
    "RESOURCE-TYPE",
    "NAME",
    "PATTERN-TYPE",
    "PRINCIPAL",
    "HOST",
    "OPERATION",
    "PERMISSION",
];

impl AclsCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List { rule, effective } => {
                let acls = rule.matching(admin, effective).await?;
                out.rows(&COLUMNS, acls.iter().map(row).collect());
            }
            Self::Create {
                rule,
                producer,
                consumer,
            } => {
                let acls = rule.new_acls(producer, consumer)?;
                let created = out.successes(admin.create_acls(acls).await);
                out.rows(&COLUMNS, created.iter().map(|(acl, ())| row(acl)).collect());
            }
            Self::Delete { rule, mode } => {
                let mut acls = rule.matching(admin, false).await?;
                if acls.is_empty() {
                    return Err("no ACL matches".into());
                }
                if mode.execute {
                    acls = out.succeeded(admin.delete_acls(acls).await);
                }
                let rows = acls.iter().map(row).collect();
                out.changes(&COLUMNS, rows, &mode, "delete these ACLs");
            }
        }
        Ok(())
    }
}

impl RuleArgs {
    fn resources(&self) -> Vec<ResourcePattern> {
        let mut resources = Vec::new();
        for (resource_type, names) in [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ] {
            for name in names {
                resources.push(if self.prefixed {
                    ResourcePattern::prefixed(resource_type, name)
                } else {
                    ResourcePattern::literal(resource_type, name)
                });
            }
        }
        if self.cluster {
            resources.push(ResourcePattern::cluster());
        }
        resources
    }

    async fn matching(&self, admin: &Admin, effective: bool) -> Result<Vec<Acl>> {
        let mut filters = Vec::from_iter(self.resources().into_iter().map(|resource| {
            if effective {
                AclFilter::any().applying_to(resource.resource_type(), resource.name())
            } else {
                AclFilter::any().resource(resource)
            }
        }));
        if filters.is_empty() {
            filters.push(AclFilter::any());
        }
        let mut acls = Vec::new();
        for filter in &filters {
            acls.extend(admin.describe_acls(filter).await?);
        }
        acls.retain(|acl| self.matches(acl));
        acls.sort();
        acls.dedup();
        Ok(acls)
    }

    fn matches(&self, acl: &Acl) -> bool {
        let admits =
            |wanted: &[String], text| wanted.is_empty() || wanted.iter().any(|it| it == text);
        let is_denial = acl.permission() == AclPermission::Deny;
        let has_other_permission = if is_denial { self.allow } else { self.deny };
        admits(&self.principal, acl.principal())
            && admits(&self.host, acl.host())
            && (self.operation.is_empty() || self.operation.contains(&acl.operation()))
            && !has_other_permission
    }

    fn new_acls(&self, producer: bool, consumer: bool) -> Result<Vec<Acl>> {
        let resources = self.resources();
        if self.principal.is_empty() || resources.is_empty() {
            let needed = "a --principal, and a --topic, --group, --transactional-id or --cluster";
            return Err(format!("an ACL needs {needed}").into());
        }
        let any_host = ["*".to_owned()];
        let hosts = if self.host.is_empty() {
            &any_host[..]
        } else {
            &self.host
        };
        let mut acls = Vec::new();
        for resource in resources {
            let mut operations = self.operation.clone();
            if producer {
                operations.extend(producer_operations(resource.resource_type()));
            }
            if consumer {
                operations.extend(consumer_operations(resource.resource_type()));
            }
            if operations.is_empty() {
                let (kind, name) = (resource.resource_type(), resource.name());
                return Err(format!("name an --operation for {kind} {name}").into());
            }
            for operation in operations {
                for principal in &self.principal {
                    let acl = if self.deny {
                        Acl::deny(principal, operation, resource.clone())
                    } else {
                        Acl::allow(principal, operation, resource.clone())
                    };
                    acls.extend(hosts.iter().map(|host| acl.clone().with_host(host)));
                }
            }
        }
        Ok(acls)
    }
}

fn producer_operations(resource_type: ResourceType) -> &'static [AclOperation] {
    use AclOperation::{Create, Describe, IdempotentWrite, Write};
    match resource_type {
        ResourceType::Topic => &[Write, Describe, Create],
        ResourceType::TransactionalId => &[Write, Describe],
        ResourceType::Cluster => &[IdempotentWrite],
        _ => &[],
    }
}

fn consumer_operations(resource_type: ResourceType) -> &'static [AclOperation] {
    use AclOperation::{Describe, Read};
    match resource_type {
        ResourceType::Topic => &[Read, Describe],
        ResourceType::Group => &[Read],
        _ => &[],
    }
}

fn principal(text: &str) -> Result<String> {
    match text.split_once(':') {
        Some((kind, name)) if !kind.is_empty() && !name.is_empty() => Ok(text.to_owned()),
        _ => Err("expected a type and a name, as in User:billing".into()),
    }
}

fn row(acl: &Acl) -> Value {
    json!({
        "resource_type": acl.resource().resource_type().to_string(),
        "name": acl.resource().name(),
        "pattern_type": acl.resource().pattern_type().to_string(),
        "principal": acl.principal(),
        "host": acl.host(),
        "operation": acl.operation().to_string(),
        "permission": acl.permission().to_string(),
    })
}
