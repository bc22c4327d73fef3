use support::{Bed, Process, Result, Signal, example, output, wait_until};

use crate::fill;

support::behaviour!(
    ctrl_c_leaves_everything_committed,
    offsets_in_sqlite_say_where_to_go_on
);

async fn ctrl_c_leaves_everything_committed(bed: Bed) -> Result {
    let topic = bed.topic("shown", 2).await;
    fill(&bed, &topic, 2, 130).await?;
    assert_eq!(
        output(example("without_group").args([bed.bootstrap_servers(), &topic]))
            .await
            .lines()
            .count(),
        260
    );
    let range = [bed.bootstrap_servers(), &topic, "1000"];
    assert_eq!(
        output(example("read_range").args(range))
            .await
            .lines()
            .count(),
        260
    );
    for name in ["async_commits", "commit_on_revoke", "partition_streams"] {
        let group = bed.unique(name);
        let mut member =
            Process::spawn(example(name).args([bed.bootstrap_servers(), &topic, &group]));
        member.wait_for_line("stored").await;
        member.signal(Signal::Int);
        assert!(member.wait().await.success(), "{}", member.stderr());
        assert_eq!(
            bed.committed(&group).await,
            member.lines().len() as i64,
            "{name}"
        );
    }
    Ok(())
}

async fn offsets_in_sqlite_say_where_to_go_on(bed: Bed) -> Result {
    let (topic, folder) = (bed.topic("rows", 2).await, tempfile::tempdir()?);
    let file = folder.path().join("rows.db");
    let rows = || -> rusqlite::Result<(i64, i64)> {
        let query = "SELECT count(*), count(DISTINCT part || ' ' || position) FROM records";
        rusqlite::Connection::open(&file)?.query_row(query, [], |row| row.try_into())
    };
    for total in [20, 40] {
        fill(&bed, &topic, 2, 10).await?;
        // A new group each time, so that nobody waits for the killed member's session to end.
        let _killed_on_drop = Process::spawn(
            example("offsets_in_sqlite")
                .args([bed.bootstrap_servers(), &topic, &bed.unique("g")])
                .arg(&file),
        );
        wait_until("the rows", async || {
            rows().is_ok_and(|(_, distinct)| distinct == total)
        })
        .await;
        assert_eq!(rows()?.0, total);
    }
    Ok(())
}
