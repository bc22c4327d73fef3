//! The shape of the crate: what may cross threads, how modules depend on each other, and what the
//! manual shows.

use std::{
    collections::BTreeMap,
    fs,
    future::pending,
    path::{Path, PathBuf},
    time::Duration,
};

use ottla::{admin::*, diagnosis::*, *};
use regex::Regex;

macro_rules! have {
    ($bounds:tt: $($name:ty),*) => { $(have!(@one $bounds $name);)* };
    (@one ($($bound:tt)*) $name:ty) => { const _: fn() = || { fn check<T: $($bound)*>() {} check::<$name>() }; };
}

have!((Clone + Send + Sync + Unpin + 'static): Admin, Config, ConsumerEvent, ConsumerHandle, Diagnosis, Error, GroupLag,
    GroupMetadata, Health, HealthProbe, Metrics, OffsetAndMetadata, OwnedRecord, PreparedTransaction, Producer,
    ProducerBuilder, RecordMetadata, TimeoutReport, TopicPartition, testing::Cluster);
have!((Send + Sync + Unpin + 'static): Ack, AckedRecords, Commit, Consumer, Delivery, Events, OwnedRecords, Records,
    Transaction, Rebalance, Output, ConsumerRecord<'static>, Record<'static>, RecordsIter<'static>);
have!((Send + 'static): ConsumerBuilder, ExactlyOnce, Processor);

/// It passes by compiling. A task is where the compiler is strictest about what a future borrows.
const _: fn(Config, String, Vec<TopicPartition>) = |config, name, all| {
    tokio::spawn(async move {
        let (one, names) = (&all[0], [&name]);
        let producer = Producer::builder(&config).connect().await?;
        producer.send(&name, Record::new(&name)).await?.await?;
        producer.send_as(&name, &name, &1).await?;
        producer
            .send_all(&name, &[Record::new(&name)], &mut Vec::new())
            .await?;
        producer.partitions_for(&name).await?;
        producer.flush().await?;

        let mut consumer = Consumer::builder(&config).connect().await?;
        let records = consumer.poll(Duration::ZERO).await?;
        consumer.recv().await?;
        consumer.commit_sync().await?;
        consumer.commit_offsets_sync(records.next_offsets()).await?;
        consumer
            .handle()
            .commit_offsets_sync([(one.clone(), 1)])
            .await?;
        consumer.position(one).await?;
        consumer.committed(&all).await?;
        consumer.beginning_offsets(&all).await?;
        consumer.end_offsets([one]).await?;
        consumer.offsets_for_times([(one.clone(), 1)]).await?;
        consumer.partitions_for(&name).await?;
        consumer.events().recv().await;
        consumer.unsubscribe().await?;
        consumer.close().await?;

        let mut reader = TopicReader::builder(&config).connect().await?;
        reader.next_records().await?;
        reader.close().await?;
        let table: Table<String, i64> = Table::builder(&config, &name).connect().await?;
        table.ready().await?;
        table.catch_up().await?;
        table.wait_for_offset(0, 0).await?;
        table.changes().recv().await;
        let mut streams = Consumer::builder(&config)
            .build()?
            .into_partition_streams()?;
        if let Some(mut stream) = streams.next_stream().await? {
            stream.next_records().await?;
            stream.recv().await?;
        }
        streams.close().await?;

        let transaction = producer.begin_transaction().await?;
        transaction.send(&name, Record::new(&name)).await?;
        transaction
            .send_offsets(records.next_offsets(), &GroupMetadata::new(&name))
            .await?;
        transaction.commit().await?;
        transaction.abort().await?;
        _ = producer
            .commit_prepared(&transaction.prepare().await?)
            .await?;
        producer.close().await?;

        let admin = Admin::builder(&config).connect().await?;
        admin.describe_cluster().await?;
        _ = admin.create_topics([NewTopic::new(&name)]).await;
        _ = admin.add_partitions([(&name, 2)]).await;
        admin.list_topics().await?;
        _ = admin.describe_topics(names).await;
        _ = admin.describe_topic_configs(names).await;
        _ = admin.delete_topics(names).await;
        _ = admin.end_offsets(&all, IsolationLevel::ReadCommitted).await;
        _ = admin.delete_records([(one.clone(), 1)]).await;
        _ = admin.list_groups().await?;
        _ = admin.describe_groups(names).await;
        _ = admin.delete_groups(names).await;
        _ = admin.list_group_offsets(&name).await?;
        _ = admin.alter_group_offsets(&name, [(one.clone(), 1)]).await;
        _ = admin
            .delete_group_offsets(&name, all.iter().filter(|it| it.partition() > 0))
            .await;
        _ = admin
            .reset_group_offsets(&name, &all, ResetTo::Earliest)
            .await;
        admin.lag(&name).await?;
        _ = admin.describe_share_groups(names).await;
        _ = admin.list_share_group_offsets(&name).await?;
        _ = admin
            .alter_share_group_offsets(&name, [(one.clone(), 1)])
            .await;
        _ = admin
            .plan_share_group_reset(&name, &all, ResetTo::Latest)
            .await;
        _ = admin
            .reset_share_group_offsets(&name, &all, ResetTo::Latest)
            .await;
        _ = admin.delete_share_group_offsets(&name, names).await;
        let resource = || ConfigResource::Group(name.clone());
        _ = admin.describe_configs([resource()]).await;
        _ = admin
            .alter_configs([(resource(), [ConfigChange::delete(&name)])])
            .await;
        _ = admin.ensure_topics([NewTopic::new(&name)]).await;
        _ = admin.remove_static_members(&name, names).await;
        let acls = admin.describe_acls(&AclFilter::any()).await?;
        _ = admin.create_acls(acls.clone()).await;
        _ = admin.delete_acls(acls).await;
        admin.list_scram_credentials().await?;
        _ = admin
            .set_scram_passwords([ScramPassword::new(&name, ScramMechanism::Sha512, &name)])
            .await;
        _ = admin
            .delete_scram_credentials([(&name, ScramMechanism::Sha512)])
            .await;
        admin.list_quotas().await?;
        _ = admin
            .alter_quotas([(QuotaEntity::user(None), [(&name, None)])])
            .await;
        _ = admin.list_transactions().await?;
        _ = admin.describe_transactions(names).await;
        _ = admin.describe_producers(&all).await;
        _ = admin.find_hanging_transactions(&all, Duration::ZERO).await;
        admin.abort_transaction(one, 0).await?;
        _ = admin.fence_producers(names).await;
        _ = admin.describe_log_dirs().await?;
        _ = admin.alter_replica_log_dirs(1, &name, &all).await;
        _ = admin.elect_leaders(ElectionType::Preferred, &all).await;
        _ = admin.reassign_partitions([(one.clone(), vec![1])]).await;
        _ = admin.cancel_reassignments(&all).await;
        admin.list_reassignments().await?;
        admin.describe_features().await?;
        _ = admin
            .update_features([(&name, 1)], UpgradeType::Upgrade)
            .await;
        admin.describe_quorum().await?;
        diagnose(&config).await?;

        Processor::new(&config, &name, names)
            .run(async |_| Ok(()), pending::<()>())
            .await?;
        Processor::new(&config, &name, names)
            .run_batches(1, Duration::ZERO, async |_| Ok(()), pending::<()>())
            .await?;
        let copy = async |records: &Records, output: &Output| {
            for record in records {
                output
                    .send("copies", Record::from_parts(record.key(), record.value()))
                    .await?;
            }
            Ok(())
        };
        ExactlyOnce::new(&config, &name, names)
            .run(copy, pending::<()>())
            .await
    });
};

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries
            .flat_map(|entry| files(entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path],
    }
}

fn captures(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|found| found[1].to_owned())
        .collect()
}

#[test]
fn modules_import_only_from_the_rows_above_them() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let layers = page.split("\n## ").find(|part| part.starts_with("Layers"));
    let rows = captures(r"(?m)^\| (`.*?`) \|", layers.unwrap());
    let named = |(row, names): (usize, &String)| {
        captures(r"`(\w+)`", names)
            .into_iter()
            .map(move |name| (name, row))
    };
    let row_of: BTreeMap<_, _> = rows.iter().enumerate().flat_map(named).collect();
    let (comments, mut imports) = (Regex::new("//.*").unwrap(), 0);
    for file in files("src".into()) {
        let path = file.with_extension("");
        let module = path.iter().nth(1).unwrap().to_str().unwrap();
        if ["lib", "bin"].contains(&module) || path.iter().any(|part| part == "tests") {
            continue;
        }
        let Ok(source) = fs::read_to_string(&file) else {
            continue;
        };
        let source = comments.replace_all(source.split("\nmod tests {").next().unwrap(), "");
        let mut used = captures(r"crate::(\w+)", &source);
        for list in captures(r"(?s)use crate::\{(.*?)\};", &source) {
            let mut depth = 0;
            let outermost = list.chars().filter(|&letter| {
                depth += i32::from(letter == '{') - i32::from(letter == '}');
                depth == 0
            });
            used.extend(captures(r"(?:^|,)\s*(\w+)", &String::from_iter(outermost)));
        }
        for other in used.iter().filter(|other| *other != module) {
            let is_above = row_of.get(other).is_some_and(|row| *row < row_of[module]);
            assert!(
                is_above || row_of[module] == rows.len() - 1,
                "{} imports {other}",
                file.display()
            );
            imports += 1;
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
}

#[test]
fn the_architecture_page_names_files_and_types_that_exist() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let paths = captures(r"`(\w+/[\w/.]*)`", &page);
    assert!(paths.len() > 100, "only {} paths were found", paths.len());
    for path in paths {
        let exists = |base: &str| Path::new(base).join(&path).exists();
        assert!(exists("src") || exists("."), "there is no {path}");
    }
    let sources = files("src".into()).into_iter().flat_map(fs::read_to_string);
    let types = captures(
        r"(?-u)(?:struct|enum|trait) (\w+)",
        &String::from_iter(sources),
    );
    for name in captures(r"`((?:[A-Z][a-z]+){2,})[`:]", &page) {
        assert!(types.contains(&name), "there is no {name}");
    }
}

/// The command is a crate of its own, and wire types have the names of Apache's schemas.
/// `no_export` stands for `export` under the same names, and no build has both.
#[test]
fn each_type_name_means_one_thing() {
    let definition =
        Regex::new(r"(?m-u)^(?:pub[a-z(): ]*)?(?:struct|enum|trait|type) (\w+)").unwrap();
    let mut homes = BTreeMap::new();
    for file in files("src".into()) {
        let is_apart = |part| {
            ["bin", "messages", "no_export", "tests"]
                .iter()
                .any(|name| part == *name)
        };
        if file.with_extension("").iter().any(is_apart) {
            continue;
        }
        let source = fs::read_to_string(&file).unwrap();
        for found in definition.captures_iter(&source) {
            let name = found[1].to_owned();
            let other = homes.insert(name.clone(), file.clone());
            assert_eq!(other, None, "{name} is in {} too", file.display());
        }
    }
    assert!(homes.len() > 300, "only {} types were found", homes.len());
}

/// Cargo finds neither by itself here, so one that no manifest names would never be compiled.
#[test]
fn every_example_and_benchmark_is_in_a_manifest() {
    let manifests =
        ["Cargo.toml", "examples/Cargo.toml", "benches/Cargo.toml"].map(fs::read_to_string);
    let manifests = manifests.map(|text| text.unwrap()).concat();
    for (folder, table) in [("examples", "example"), ("benches", "bench")] {
        let named = captures(&format!(r#"\[\[{table}\]\]\s+name = "(\w+)""#), &manifests);
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            if path.extension().is_some_and(|extension| extension == "rs")
                || path.join("main.rs").exists()
            {
                let name = path.file_stem().unwrap().to_str().unwrap();
                assert!(
                    named.iter().any(|it| it == name),
                    "no manifest names {}",
                    path.display()
                );
            }
        }
    }
}

#[test]
fn the_manual_is_compiled_and_its_links_hold() {
    let compiled = fs::read_to_string("src/lib.rs").unwrap();
    let pages = [
        files("docs".into()),
        vec!["README.md".into(), "CONTRIBUTING.md".into()],
    ]
    .concat();
    for page in pages
        .iter()
        .filter(|page| page.extension().unwrap() == "md")
    {
        let (text, name) = (fs::read_to_string(page).unwrap(), page.display());
        for language in captures(r"(?m)^```(.*?)\r?$", &text).iter().step_by(2) {
            let is_compiled = language == "rust" && compiled.contains(&format!("../{name}"));
            assert!(
                is_compiled || ["sh", "text", "properties"].contains(&&**language),
                "{name}: {language:?}"
            );
        }
        for link in captures(r"\]\(([^):]+)\)", &text) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let target =
                fs::read_to_string(target).unwrap_or_else(|_| panic!("{name} links to {link}"));
            let slug = |title: &String| {
                title
                    .trim()
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(['\'', '`', ','], "")
            };
            let is_there = captures(r"(?m)^#+ (.*)", &target)
                .iter()
                .any(|title| slug(title) == anchor);
            assert!(anchor.is_empty() || is_there, "{name} links to {link}");
        }
    }
}
