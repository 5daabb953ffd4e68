//! Nothing opens, and nobody who stays admitted is cut off, while lists and policies change.

use super::*;
use crate::rig::renaming::Renaming;

#[test]
fn edits_and_restarts_leave_no_gap() {
    let web = balancer("web", 1);
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    files.apply(policy("edge", json!({"deny": ["feed"]})));
    let mut daemon = lab.node().sluice(&files).start();
    let expect = |hosts| wait_for_admitted(&lab, |family| web.lb(family), hosts);
    expect(&[OFFICE, COMPANY, STRANGER]);
    let finish = watch(&lab, web.lb(V4));

    files.apply(object(
        "SourceRangeList",
        "feed",
        json!({"ranges": hosts(&[ATTACKER, COMPANY])}),
    ));
    expect(&[OFFICE, STRANGER]);
    files.apply(policy(
        "edge",
        json!({"deny": ["feed"], "allow": ["company"]}),
    ));
    expect(&[OFFICE]);
    daemon.restart();
    expect(&[OFFICE]);

    // The attacker moves from one part of the list to another.
    let part = |name, denied: &[u8]| {
        object(
            "SourceRangeList",
            name,
            json!({"partOf": "feed", "ranges": hosts(denied)}),
        )
    };
    let head = |parts: &[&str]| object("SourceRangeList", "feed", json!({"parts": parts}));
    files.apply_all([part("feed.1", &[ATTACKER]), head(&["feed.1"])]);
    expect(&[OFFICE, COMPANY]);
    files.apply_all([
        part("feed.2", &[COMPANY]),
        part("feed.3", &[ATTACKER]),
        head(&["feed.2", "feed.3"]),
    ]);
    files.delete(part("feed.1", &[]));
    expect(&[OFFICE]);
    finish();

    files.delete(policy("edge", Value::Null));
    expect(&EVERYONE);
}

#[test]
fn a_list_that_comes_and_goes_opens_and_closes_its_service() {
    let web = balancer("web", 1).annotation(ALLOW_LISTS, "partners");
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    let daemon = lab.node().sluice(&files).start();
    let expect = |hosts| wait_for_admitted(&lab, |family| web.lb(family), hosts);
    expect(&[]);
    daemon.wait_for_log("does not exist, so it admits nobody");
    let partners = object(
        "SourceRangeList",
        "partners",
        json!({"ranges": hosts(&[STRANGER])}),
    );
    files.apply(&partners);
    expect(&[STRANGER]);
    files.delete(&partners);
    expect(&[]);
}

#[test]
fn a_source_that_joins_a_deny_list_loses_its_open_connections_in_every_mode() {
    for mode in ["strict", "kube-proxy"] {
        let web = balancer("web", 1);
        let lab = Lab::new();
        let files = manifests(&lab, [&web]);
        files.apply(policy("edge", json!({"deny": ["feed"]})));
        let _daemon = lab
            .node()
            .sluice(&files)
            .arg(format!("--source-range-mode={mode}"))
            .start();
        let connect = |host| {
            lab.client(V4.documentation_ip(host))
                .tcp(web.lb(V4))
                .connect()
        };
        let (kept, cut) = (connect(OFFICE), connect(STRANGER));
        assert_eq!(cut.ask().pod(), Some("a"));

        files.apply(object(
            "SourceRangeList",
            "feed",
            json!({"ranges": hosts(&[STRANGER])}),
        ));
        eventually("the connection to stop", || cut.ask().pod().is_none());
        assert_eq!(kept.ask().pod(), Some("a"));
    }
}

#[test]
fn renaming_a_list_changes_no_verdict_in_whatever_order_the_watches_deliver() {
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    api.install_crds();
    let services = Vec::from_iter((1..=30).map(|number| balancer(&format!("s{number}"), number)));
    api.apply_all(
        services
            .iter()
            .flat_map(|it| it.with_slices([lab.pod("a")])),
    );
    let renaming = Renaming {
        denied: hosts(&[ATTACKER]),
        allowed: hosts(&[OFFICE, ATTACKER]),
        others: 5000,
    };
    renaming.begin(&api);
    let _daemon = lab.node().sluice(&api).arg(api.admin_flag()).start();
    let finish = [&services[0], &services[29]].map(|service| watch(&lab, service.lb(V4)));
    let open = lab
        .client(V4.documentation_ip(OFFICE))
        .tcp(services[29].lb(V4))
        .connect();

    for (round, order) in (1..).zip([[0, 1, 2], [2, 1, 0], [1, 2, 0], [0, 2, 1]]) {
        renaming.apply(&api, round, order);
        Renaming::wait_for(&lab, round);
    }
    finish.into_iter().for_each(|finish| finish());
    assert_eq!(open.ask().pod(), Some("a"));
}

#[test]
fn moving_to_an_equal_list_while_a_feed_is_being_written_cuts_nobody() {
    let on = |list| balancer("web", 1).annotation(ALLOW_LISTS, list);
    let fed = balancer("fed", 2).annotation(DENY_LISTS, "feed");
    let lab = Lab::new();
    let files = manifests(&lab, [&on("old"), &fed]);
    files.apply(long_list("old", &[OFFICE], 0));
    let _daemon = lab.node().sluice(&files).start();
    let office = lab
        .client(V4.documentation_ip(OFFICE))
        .tcp(on("old").lb(V4));
    let connections = Vec::from_iter((0..20).map(|_| office.connect()));
    let cut = lab
        .client(V4.documentation_ip(STRANGER))
        .tcp(fed.lb(V4))
        .connect();

    files.apply(long_list("feed", &[STRANGER], 30_000));
    files.apply(long_list("new", &[OFFICE], 0));
    files.apply(on("new"));
    files.delete(long_list("old", &[], 0));
    eventually("the feed's sweep", || cut.ask().pod().is_none());
    assert!(connections.iter().all(|it| it.ask().pod() == Some("a")));
}

#[test]
fn an_edit_of_a_long_list_leaves_its_set_alone_also_across_a_restart() {
    let web = balancer("web", 1).annotation(DENY_LISTS, "feed");
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    files.apply(long_list("feed", &[ATTACKER], 2000));
    let mut daemon = lab.node().sluice(&files).start();
    let bases = || {
        let sets = lab.node().netns.nft_names("sets");
        Vec::from_iter(
            sets.lines()
                .filter(|it| it.contains("list4/feed/"))
                .map(String::from),
        )
    };
    let before = bases();
    assert_eq!(before.len(), 1);
    for (denied, admitted) in [
        (&[ATTACKER, COMPANY][..], &[OFFICE, STRANGER][..]),
        (&[STRANGER], &[OFFICE, ATTACKER, COMPANY]),
    ] {
        files.apply(long_list("feed", denied, 2000));
        wait_for_admitted(&lab, |family| web.lb(family), admitted);
        daemon.restart();
        wait_for_admitted(&lab, |family| web.lb(family), admitted);
        assert_eq!(bases(), before);
    }
}

#[test]
fn an_upgrade_from_the_first_release_of_format_2_leaves_no_gap_in_a_policy() {
    let web = balancer("web", 1).annotation(ALLOW_LISTS, "company");
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    files.apply(policy("edge", json!({"deny": ["feed"]})));
    let launch = lab.node().sluice(&files);
    let mut daemon = launch
        .clone()
        .program(api_server::asset("kube-sluice-d9582a5"))
        .start();
    let node_port = |family| lab.node().port(family, web.node_port());
    wait_for_admitted(&lab, node_port, &EVERYONE);
    let finish = watch(&lab, web.lb(V4));
    daemon.kill();
    let _daemon = launch.start();
    wait_for_admitted(&lab, node_port, &[OFFICE, COMPANY, STRANGER]);
    wait_for_admitted(&lab, |family| web.lb(family), &[OFFICE, COMPANY]);
    finish();
}
