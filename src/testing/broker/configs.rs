//! Describing and changing the settings of topics, and setting those of share groups.

use std::collections::BTreeMap;

use super::{Checked, ClusterState, RequestContext, code_of, each, topics::CONFIGS};
use crate::{
    error::ErrorCode,
    protocol::messages::{
        describe_configs_request::DescribeConfigsResource, describe_configs_response::*,
        incremental_alter_configs_request::AlterConfigsResource,
        incremental_alter_configs_response::AlterConfigsResourceResponse, *,
    },
};

const TOPIC_RESOURCE: i8 = 2;
const GROUP_RESOURCE: i8 = 32;
const SET_FOR_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;

impl ClusterState {
    pub fn incremental_alter_configs(
        &mut self,
        call: &RequestContext,
        request: IncrementalAlterConfigsRequest,
    ) -> IncrementalAlterConfigsResponse {
        let responses = each(request.resources, |resource| {
            let altered = call.admit().and_then(|()| self.alter_configs(&resource));
            AlterConfigsResourceResponse {
                error_code: code_of(altered),
                error_message: None,
                resource_type: resource.resource_type,
                resource_name: resource.resource_name,
            }
        });
        IncrementalAlterConfigsResponse {
            responses,
            ..Default::default()
        }
    }

    fn alter_configs(&mut self, resource: &AlterConfigsResource) -> Checked {
        if resource.resource_type == GROUP_RESOURCE {
            return resource.configs.iter().try_for_each(|change| {
                require!(change.config_operation == SET, INVALID_REQUEST);
                let value = change.value.as_deref().unwrap_or_default();
                self.share
                    .set_config(&resource.resource_name, &change.name, value)
            });
        }
        require!(resource.resource_type == TOPIC_RESOURCE, INVALID_REQUEST);
        let topic = self.topics.named_mut(&resource.resource_name)?;
        for change in &resource.configs {
            let given = change.value.as_deref().unwrap_or_default();
            let value = match change.config_operation {
                SET => given.to_owned(),
                DELETE => {
                    topic.configs.remove(&change.name);
                    continue;
                }
                append_or_subtract => {
                    let mut items = Vec::from_iter(topic.config(&change.name).split(','));
                    items.retain(|item| !item.is_empty() && *item != given);
                    if append_or_subtract == APPEND {
                        items.push(given);
                    }
                    items.join(",")
                }
            };
            topic.configs.insert(change.name.clone(), value);
        }
        Ok(())
    }

    pub fn describe_configs(
        &mut self,
        call: &RequestContext,
        request: DescribeConfigsRequest,
    ) -> DescribeConfigsResponse {
        let results = each(request.resources, |resource| {
            let configs = call.admit().and_then(|()| self.configs_of(&resource));
            DescribeConfigsResult {
                error_code: code_of(configs.as_ref().map_err(|&code| code)),
                error_message: None,
                resource_type: resource.resource_type,
                resource_name: resource.resource_name,
                configs: configs.unwrap_or_default(),
            }
        });
        DescribeConfigsResponse {
            results,
            ..Default::default()
        }
    }

    fn configs_of(
        &self,
        resource: &DescribeConfigsResource,
    ) -> Checked<Vec<DescribeConfigsResourceResult>> {
        require!(resource.resource_type == TOPIC_RESOURCE, INVALID_REQUEST);
        let set = self.topics.named(&resource.resource_name)?.configs.iter();
        let mut configs: BTreeMap<_, _> = CONFIGS
            .iter()
            .map(|&(name, value)| (name, (value, DEFAULT)))
            .collect();
        configs.extend(set.map(|(name, value)| (name.as_str(), (value.as_str(), SET_FOR_TOPIC))));
        configs.retain(|name, _| {
            resource
                .configuration_keys
                .as_ref()
                .is_none_or(|keys| keys.iter().any(|key| key == name))
        });
        Ok(each(configs, |(name, (value, config_source))| {
            DescribeConfigsResourceResult {
                name: name.to_owned(),
                value: Some(value.to_owned()),
                config_source,
                ..Default::default()
            }
        }))
    }
}
