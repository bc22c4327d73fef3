//! Where AWS's credentials come from: the usual sources, and the options of `IAMLoginModule`.
//!
//! The library reads each source. The order is kept here, since its own chain passes over a source
//! that fails, and would then log in as somebody else or hide the cause.

use std::{error::Error as _, fmt, io};

use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential,
    DefaultCredentialProvider, ECSCredentialProvider, EnvCredentialProvider,
    IMDSv2CredentialProvider, ProcessCredentialProvider, Profile, RequestSigner, SharedConfig,
    StaticCredentialProvider,
};
use reqsign_core::{Context, ProvideCredential, Signer, StaticEnv};

use crate::{
    config::{invalid, jaas::JaasOptions},
    error::{Result, deeper_causes},
    security::{Problem, SaslError},
};

/// AWS's Java library has this one, and policies may name it. MSK refuses a re-authentication under
/// another name.
const SESSION_NAME: &str = "aws-msk-iam-auth";

/// `None` if the source is not set up.
type FoundCredential = Result<Option<Credential>, SaslError>;

pub(super) struct AwsCredentialSources {
    keys: Option<Credential>,
    profile: Option<String>,
    role: Option<RoleToAssume>,
}

struct RoleToAssume {
    arn: String,
    session_name: Option<String>,
    external_id: Option<String>,
    sts_region: Option<String>,
}

impl AwsCredentialSources {
    pub(super) fn new(options: &JaasOptions) -> Result<Self> {
        let option = |name: &str| options.get(name).filter(|it| !it.is_empty()).cloned();
        let keys = match (
            option("awsRoleAccessKeyId"),
            option("awsRoleSecretAccessKey"),
        ) {
            (Some(access_key_id), Some(secret_access_key)) => Some(Credential {
                access_key_id,
                secret_access_key,
                session_token: option("awsRoleSessionToken"),
                expires_in: None,
            }),
            (None, None) => None,
            _ => {
                return Err(invalid(
                    "sasl.jaas.config must have both awsRoleAccessKeyId and awsRoleSecretAccessKey, or neither",
                ));
            }
        };
        let role = option("awsRoleArn").map(|arn| RoleToAssume {
            arn,
            session_name: option("awsRoleSessionName"),
            external_id: option("awsRoleExternalId"),
            sts_region: option("awsStsRegion"),
        });
        Ok(Self {
            keys,
            profile: option("awsProfileName"),
            role,
        })
    }

    /// The region of the environment or the profile.
    pub(super) async fn region(&self, context: &Context) -> Result<String, SaslError> {
        let from_variables = context
            .env_var("AWS_REGION")
            .or(context.env_var("AWS_DEFAULT_REGION"));
        let region = match from_variables {
            Some(region) => Some(region),
            None => self
                .load_profile(context)
                .await?
                .and_then(|it| it.region().map(String::from)),
        };
        region.ok_or_else(|| {
            let cause = "neither the broker's name nor the environment tells the AWS region";
            SaslError::new(Problem::NoCredentials, cause, "Set sasl.aws.region")
        })
    }

    pub(super) async fn fetch(
        &self,
        context: &Context,
        region: &str,
    ) -> Result<Credential, SaslError> {
        let context = &with_regional_sts(context, region);
        let own = match (&self.keys, &self.profile) {
            (Some(keys), _) => keys.clone(),
            (None, Some(name)) => self.ask_profile(context, region).await?.ok_or_else(|| {
                no_credentials(format_args!("the profile {name:?} is missing, or has none"))
            })?,
            (None, None) => self
                .ask_usual_sources(context, region)
                .await?
                .ok_or_else(|| {
                    no_credentials(
                        "the environment, the profile, the container and the instance have none",
                    )
                })?,
        };
        match &self.role {
            Some(role) => role.assume(context, &own, region).await,
            None => Ok(own),
        }
    }

    /// In the order of AWS's SDK for Java.
    async fn ask_usual_sources(&self, context: &Context, region: &str) -> FoundCredential {
        let mut found = ask(context, "the environment", EnvCredentialProvider::new()).await?;
        if found.is_none() && context.env_var("AWS_WEB_IDENTITY_TOKEN_FILE").is_some() {
            let source = AssumeRoleWithWebIdentityCredentialProvider::default();
            found = ask(context, "the web identity", source).await?;
        }
        if found.is_none() {
            found = self.ask_profile(context, region).await?;
        }
        if found.is_none() {
            found = ask(
                context,
                "the container's endpoint",
                ECSCredentialProvider::default(),
            )
            .await?;
        }
        if found.is_none() {
            let origin = "no other source has any, and the instance's metadata";
            found = ask(context, origin, IMDSv2CredentialProvider::new()).await?;
        }
        Ok(found)
    }

    async fn ask_profile(&self, context: &Context, region: &str) -> FoundCredential {
        let Some(profile) = self.load_profile(context).await? else {
            return Ok(None);
        };
        let origin = &format!("the profile {:?}", profile.name());
        let property = |name| profile.get(name).map(String::from);
        // The library follows a profile's role only to a `source_profile`.
        match (
            property("role_arn"),
            profile.get("credential_source"),
            profile.get("web_identity_token_file"),
        ) {
            (Some(arn), _, Some(file)) => {
                let source =
                    AssumeRoleWithWebIdentityCredentialProvider::with_config(arn, file.into())
                        .with_role_session_name(
                            property("role_session_name").unwrap_or(SESSION_NAME.into()),
                        );
                ask(context, origin, source).await
            }
            (Some(arn), Some(source), None) => {
                let own = match source {
                    "Environment" => ask(context, origin, EnvCredentialProvider::new()).await?,
                    "EcsContainer" => {
                        ask(context, origin, ECSCredentialProvider::default()).await?
                    }
                    "Ec2InstanceMetadata" => {
                        ask(context, origin, IMDSv2CredentialProvider::new()).await?
                    }
                    _ => None,
                };
                let own = own.ok_or_else(|| {
                    no_credentials(format_args!("the credential_source of {origin} has none"))
                })?;
                let role = RoleToAssume {
                    arn,
                    session_name: property("role_session_name"),
                    external_id: property("external_id"),
                    sts_region: None,
                };
                role.assume(context, &own, region).await.map(Some)
            }
            (None, ..)
                if profile.get("credential_process").is_some()
                    && profile.get("aws_access_key_id").is_none() =>
            {
                ask(
                    context,
                    origin,
                    ProcessCredentialProvider::default().with_profile(profile.name()),
                )
                .await
            }
            _ => {
                let builder = DefaultCredentialProvider::builder().with_profile(profile.name());
                let keys_role_or_sso = builder
                    .no_env()
                    .no_web_identity()
                    .no_process()
                    .no_ecs()
                    .no_imds();
                ask(context, origin, keys_role_or_sso.build()).await
            }
        }
    }

    /// `None` if the files may not be read, as under another user's home in a container.
    async fn load_profile(&self, context: &Context) -> Result<Option<Profile>, SaslError> {
        let mut config = SharedConfig::new();
        if let Some(name) = &self.profile {
            config = config.with_profile(name);
        }
        let is_forbidden = |error: &reqsign_core::Error| {
            let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
            causes.any(|it| {
                it.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::PermissionDenied)
            })
        };
        match config.load(context).await {
            Ok(profile) => Ok(Some(profile)),
            Err(error) if is_forbidden(&error) => Ok(None),
            Err(error) => Err(failed("reading AWS's config and credentials files", &error)),
        }
    }
}

impl RoleToAssume {
    async fn assume(
        &self,
        context: &Context,
        own: &Credential,
        region: &str,
    ) -> Result<Credential, SaslError> {
        let region = self.sts_region.as_deref().unwrap_or(region);
        let mut keys = StaticCredentialProvider::new(&own.access_key_id, &own.secret_access_key);
        if let Some(token) = &own.session_token {
            keys = keys.with_session_token(token);
        }
        let signer = Signer::new(context.clone(), keys, RequestSigner::new("sts", region));
        let mut sts = AssumeRoleCredentialProvider::new(self.arn.clone(), signer)
            .with_role_session_name(self.session_name.clone().unwrap_or(SESSION_NAME.into()))
            .with_region(region.into())
            .with_regional_sts_endpoint();
        if let Some(id) = &self.external_id {
            sts = sts.with_external_id(id.clone());
        }
        let origin = format!("the role {}", self.arn);
        let assumed = ask(context, &origin, sts).await?;
        assumed.ok_or_else(|| no_credentials(format_args!("{origin} gave none")))
    }
}

/// Without a region the library gives up on a profile's role, and a private network often has no
/// way to the global STS.
fn with_regional_sts(context: &Context, region: &str) -> Context {
    let mut envs = context.env_vars();
    envs.entry("AWS_REGION".into()).or_insert(region.into());
    envs.entry("AWS_STS_REGIONAL_ENDPOINTS".into())
        .or_insert("regional".into());
    context.clone().with_env(StaticEnv {
        home_dir: context.home_dir(),
        envs,
    })
}

async fn ask(
    context: &Context,
    origin: &str,
    source: impl ProvideCredential<Credential = Credential>,
) -> FoundCredential {
    source
        .provide_credential(context)
        .await
        .map_err(|error| failed(origin, &error))
}

/// The library's notes on an error are left out, since they may quote a reply.
fn failed(origin: &str, error: &reqsign_core::Error) -> SaslError {
    no_credentials(format_args!(
        "{origin} failed: {error}{}",
        deeper_causes(error)
    ))
}

pub(super) fn no_credentials(cause: impl fmt::Display) -> SaslError {
    SaslError::new(
        Problem::NoCredentials,
        format_args!("no AWS credentials: {cause}"),
        "Check that `aws sts get-caller-identity` works here, and the options awsProfileName and awsRoleArn in sasl.jaas.config",
    )
}
