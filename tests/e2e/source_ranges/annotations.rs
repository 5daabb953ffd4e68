//! Annotations mean the same in every mode.

use super::*;

const CILIUM: &str = "service.cilium.io/src-ranges-policy";

fn in_every_mode(services: &[Service], check: impl Fn(&Site, Family)) {
    let mut site = Site::start(services, &[]);
    for mode in MODES {
        site.relaunch(&[&format!("--source-range-mode={mode}")]);
        for family in Family::BOTH {
            check(&site, family);
        }
    }
}

#[test]
fn a_deny_list_refuses_even_what_is_allowed() {
    let denied = "192.0.2.7/32, 2001:db8::7/128";
    let services = [
        guarded("both", 1).annotation(DENY, denied),
        Service::new("alone", 2)
            .load_balancer()
            .annotation(DENY, denied),
        Service::new("one-family", 3)
            .load_balancer()
            .annotation(DENY, "192.0.2.7/32,oops"),
    ];
    in_every_mode(&services, |site, family| {
        let [both, alone, one_family] = services.each_ref().map(|it| it.lb(family));
        site.assert_verdict(family.documentation_ip(8), both, true);
        site.assert_verdict(listed(family), both, false);
        site.assert_verdict(unlisted(family), both, false);
        site.assert_verdict(unlisted(family), alone, true);
        site.assert_verdict(listed(family), alone, false);
        site.assert_verdict(listed(family), one_family, family == V6);
        assert_eq!(site.metric("invalid_entries", "one-family"), 1.0);
    });
}

#[test]
fn a_deny_list_with_no_valid_entry_closes_only_under_strict() {
    let web = guarded("web", 1).annotation(DENY, "192.0.2.8/33");
    let mut site = Site::start([&web], &[]);
    site.assert_verdict(listed(V4), web.lb(V4), false);
    site.relaunch(&["--source-range-mode=kube-proxy"]);
    site.assert_guarded(web.lb(V4));
    site.daemon.wait_for_log("the list has no effect");
}

#[test]
fn allowed_ranges_guard_the_other_frontends_only_when_the_scope_is_all_or_unknown() {
    let scoped = |name, number| guarded(name, number).with_external_ips();
    let services = [
        scoped("unset", 1),
        scoped("narrow", 2).annotation(SCOPE, "load-balancer"),
        scoped("all", 3).annotation(SCOPE, "all"),
        scoped("unknown", 4).annotation(SCOPE, "LoadBalancer"),
    ];
    in_every_mode(&services, |site, family| {
        for (service, open) in services.iter().zip([true, true, false, false]) {
            let node_port = site.lab.node().port(family, service.node_port());
            for target in [node_port, service.external_ip(family)] {
                site.assert_verdict(listed(family), target, true);
                site.assert_verdict(unlisted(family), target, open);
                assert_verdict(site.lab.pod("b").client().tcp(target), open);
                assert_verdict(site.lab.node().client().tcp(target), open);
            }
            site.assert_verdict(unlisted(family), service.cluster_ip(family), open);
            assert_verdict(
                site.lab.pod("b").client().tcp(service.cluster_ip(family)),
                true,
            );
        }
        site.daemon.wait_for_log("so it is read as all");
    });
}

#[test]
fn the_audit_action_drops_nothing_and_an_unknown_one_enforces() {
    let services = [
        guarded("audited", 1)
            .annotation(ACTION, "audit")
            .annotation(DENY, "192.0.2.7/32"),
        guarded("enforced", 2).annotation(ACTION, "enforce"),
        guarded("unknown", 3).annotation(ACTION, "Audit"),
    ];
    in_every_mode(&services, |site, family| {
        for source in [listed(family), unlisted(family)] {
            site.assert_verdict(source, services[0].lb(family), true);
        }
        site.assert_guarded(services[1].lb(family));
        site.assert_guarded(services[2].lb(family));
        site.daemon.wait_for_log("so it is read as enforce");
    });
}

#[test]
fn ciliums_policy_inverts_the_field_and_an_unknown_one_closes_the_service() {
    let services = [
        guarded("allow", 1).annotation(CILIUM, "allow"),
        guarded("deny", 2).annotation(CILIUM, "deny"),
        guarded("unknown", 3).annotation(CILIUM, "block"),
    ];
    in_every_mode(&services, |site, family| {
        let [allow, deny, unknown] = services.each_ref().map(|it| it.lb(family));
        site.assert_guarded(allow);
        site.assert_verdict(listed(family), deny, false);
        site.assert_verdict(unlisted(family), deny, true);
        site.assert_verdict(listed(family), unknown, false);
        site.assert_verdict(unlisted(family), unknown, false);
        assert_eq!(site.metric("closed", "unknown"), 2.0);
        site.daemon.wait_for_log("so the ranges admit nobody");
    });
}
