//! Which lists the cluster denies and which it allows, since an entry is a ban or a grant by that.

use std::collections::BTreeSet;

use kube::Client;
use serde_json::value::RawValue;

use crate::cli::resources::Listing;
use crate::model::{self, Kind, ListName, NamedLists, Object};

#[derive(Default)]
pub struct Uses {
    pub denied: BTreeSet<ListName>,
    pub allowed: BTreeSet<ListName>,
}

impl Uses {
    pub async fn read(client: &Client) -> anyhow::Result<Self> {
        let (policies, services) = tokio::try_join!(
            Listing::of(Kind::SourceRangePolicy).fetch::<Box<RawValue>>(client),
            Listing::of(Kind::Service).fetch::<Box<RawValue>>(client),
        )?;
        let mut uses = Self::default();
        for (kind, objects) in [
            (Kind::SourceRangePolicy, policies),
            (Kind::Service, services),
        ] {
            for json in objects {
                match model::decode(kind, json.get().as_bytes(), "")?.object {
                    Some(Object::Policy(it)) => {
                        uses.add(&it.deny, [&it.allow, &it.default_allow, &it.except]);
                    }
                    Some(Object::Service(service)) => {
                        if let Some(it) = service.restriction {
                            uses.add(&it.deny_lists, [&it.allow_lists]);
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(uses)
    }

    fn add<const N: usize>(
        &mut self,
        denied: &Option<NamedLists>,
        allowed: [&Option<NamedLists>; N],
    ) {
        let names = |field: &Option<NamedLists>| field.clone().unwrap_or_default().names.to_vec();
        self.denied.extend(names(denied));
        self.allowed.extend(allowed.into_iter().flat_map(names));
    }
}
