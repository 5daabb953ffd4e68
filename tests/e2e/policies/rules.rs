//! How lists, policies and a Service's own ranges combine.

use super::*;

#[test]
fn any_deny_wins_and_every_ceiling_must_admit_in_every_mode() {
    let under = |name, number, policy| labelled(balancer(name, number), policy);
    let stranger = ["192.0.2.200/32", "2001:db8::c8/128"];
    let feed = "; pasted\n192.0.2.66 ; one\r\n2001:db8::42 # another\n";
    let cases: [(Service, &[u8]); 14] = [
        (balancer("unselected", 1), &EVERYONE),
        (under("default", 2, "all"), &[OFFICE]),
        (
            under("widened", 3, "all").ranges(["0.0.0.0/0"]),
            &[OFFICE, COMPANY],
        ),
        (under("above-the-ceiling", 4, "all").ranges(stranger), &[]),
        (
            under("audits", 5, "all")
                .ranges(["0.0.0.0/0"])
                .annotation("kube-sluice/source-ranges-action", "audit"),
            &[OFFICE],
        ),
        (
            under("names-a-list", 6, "all").annotation(ALLOW_LISTS, "company"),
            &[OFFICE, COMPANY],
        ),
        (under("two-ceilings", 7, "two"), &[OFFICE, ATTACKER]),
        (under("no-ceiling-list", 8, "missing"), &[]),
        (under("audited", 9, "audit"), &EVERYONE),
        (
            balancer("adds", 10)
                .ranges(stranger)
                .annotation(ALLOW_LISTS, "office"),
            &[OFFICE, ATTACKER, STRANGER],
        ),
        (
            balancer("no-allow-list", 11).annotation(ALLOW_LISTS, "missing"),
            &[],
        ),
        (
            balancer("no-deny-list", 12).annotation(DENY_LISTS, "missing, feed"),
            &[OFFICE, COMPANY, STRANGER],
        ),
        (
            balancer("pasted", 13).annotation("kube-sluice/deny-source-ranges", feed),
            &[OFFICE, COMPANY, STRANGER],
        ),
        (
            balancer("no-valid-name", 14).annotation(ALLOW_LISTS, "Office"),
            &[],
        ),
    ];
    let lab = Lab::new();
    let files = manifests(&lab, cases.iter().map(|case| &case.0));
    files.apply_all([
        policy(
            "all",
            selecting(
                "all",
                json!({"deny": ["feed"], "allow": ["company"], "defaultAllow": ["office"]}),
            ),
        ),
        policy("wide", selecting("two", json!({"allow": ["company"]}))),
        policy("narrow", selecting("two", json!({"allow": ["office"]}))),
        policy(
            "missing",
            selecting("missing", json!({"allow": ["missing"]})),
        ),
        policy(
            "audit",
            selecting("audit", json!({"deny": ["feed"], "action": "audit"})),
        ),
    ]);
    // Without the early drop, it is the rules behind it that must refuse.
    for (mode, hooked) in [
        ("strict", "auto"),
        ("kube-proxy", "none"),
        ("audit", "none"),
    ] {
        let daemon = lab
            .node()
            .sluice(&files)
            .arg(format!("--source-range-mode={mode}"))
            .arg(format!("--ingress-interfaces={hooked}"))
            .start();
        for (service, expected) in &cases {
            wait_for_admitted(&lab, |family| service.lb(family), expected);
        }
        let counted = |metric: &str, service: &str| {
            let series =
                format!("sluice_source_range_{metric}_packets_total{{service=\"{service}\"}}");
            daemon.metric(&series).unwrap_or(0.0)
        };
        if mode == "strict" {
            eventually("the counts", || {
                counted("audited", "audited") > 0.0 && counted("denied", "default") > 0.0
            });
            assert_eq!(counted("denied", "audited"), 0.0);
        }
        assert_eq!(
            not_enforced(&daemon, "no-deny-list", "missing_deny_list"),
            Some(1.0)
        );
        assert_eq!(not_enforced(&daemon, "default", "missing_deny_list"), None);
    }
}

#[test]
fn an_invalid_entry_is_reported_on_its_list_and_the_rest_apply() {
    let web = balancer("web", 1).annotation(ALLOW_LISTS, "messy");
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    files.apply(list(
        "messy",
        &[" 192.0.2.007", "192.0.2.300/24", "2001:DB8::7/128"],
    ));
    let daemon = lab.node().sluice(&files).start();
    wait_for_admitted(&lab, |family| web.lb(family), &[OFFICE]);
    assert!(daemon.wait_for_log("192.0.2.300/24").contains("messy"));
}
