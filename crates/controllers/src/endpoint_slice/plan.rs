//! Packs a Service's endpoints into slices. Every node receives each write, so writes are kept few.

use std::collections::BTreeMap;

use keelson_primitives::Labels;
use keelson_reconcile::views::{Endpoint, EndpointSliceView, ServiceView};

use super::endpoints::{Group, Wanted};

const SLICE_SIZE: usize = 100;
pub const MANAGED_BY_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
const MANAGER: &str = "endpointslice-controller.k8s.io";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub write: Vec<Slice<'a>>,
    pub delete: Vec<&'a EndpointSliceView>,
}

/// A slice as it should be.
#[derive(Debug)]
pub struct Slice<'a> {
    /// The slice that this replaces; `None` to create one.
    pub existing: Option<&'a EndpointSliceView>,
    pub group: Group,
    pub endpoints: Vec<Endpoint>,
}

/// Whether a slice is this controller's to change.
pub fn is_managed(slice: &EndpointSliceView) -> bool {
    slice.meta.labels.get(MANAGED_BY_LABEL) == Some(MANAGER)
}

/// The labels of a Service's slices: its own, and those that this controller sets.
pub fn labels(service: &ServiceView) -> Labels {
    let mut labels: BTreeMap<_, _> = service.meta.labels.iter().filter(|(key, _)| *key != HEADLESS_LABEL).collect();
    labels.extend([(EndpointSliceView::SERVICE_NAME_LABEL, service.meta.name.as_str()), (MANAGED_BY_LABEL, MANAGER)]);
    labels.extend(service.is_headless().then_some((HEADLESS_LABEL, "")));
    labels.into_iter().collect()
}

/// Decides how `slices`, which are labelled with the Service's name, come to hold the `wanted` endpoints.
pub fn plan<'a>(service: &ServiceView, wanted: Wanted<'_>, slices: &[&'a EndpointSliceView]) -> Plan<'a> {
    let managed = slices.iter().copied().filter(|slice| is_managed(slice) && !slice.meta.is_terminating());
    // An earlier Service of this name may have left some behind.
    let (mut unused, foreign): (Vec<_>, Vec<_>) =
        managed.partition(|slice| slice.meta.controller().is_some_and(|owner| owner.uid == service.meta.uid));
    unused.sort_by_key(|slice| &slice.meta.name);

    let labels = labels(service);
    let mut write = Vec::new();
    for (group, endpoints) in wanted {
        let in_group =
            |slice: &mut &EndpointSliceView| slice.address_type == group.address_type && slice.ports == group.ports;
        let existing = unused.extract_if(.., in_group).collect();
        let mut slices = pack(&group, endpoints, existing, &labels);
        // An empty slice is kept only as the one slice of an empty group.
        let needed = slices.iter().filter(|slice| !slice.endpoints.is_empty()).count().max(1);
        slices.sort_by_key(|slice| slice.endpoints.is_empty());
        unused.extend(slices.drain(needed..).filter_map(|slice| slice.existing));
        write.extend(slices.into_iter().filter(|slice| slice.differs(&labels)));
    }
    // One update is cheaper than a create and a delete, and leaves no moment with both or neither.
    for slice in write.iter_mut().filter(|slice| slice.existing.is_none()) {
        let reusable = unused.iter().position(|spare| spare.address_type == slice.group.address_type);
        slice.existing = reusable.map(|index| unused.remove(index));
    }
    write.retain(|slice| slice.existing.is_some() || !service.meta.is_terminating());
    Plan { write, delete: [unused, foreign].concat() }
}

/// Returns at least one slice. No endpoint moves from the slice that it is in.
fn pack<'a>(
    group: &Group,
    mut unplaced: BTreeMap<&str, Endpoint>,
    existing: Vec<&'a EndpointSliceView>,
    labels: &Labels,
) -> Vec<Slice<'a>> {
    let mut slices = Vec::new();
    for slice in existing {
        let still_wanted = |old: &Endpoint| unplaced.remove(old.target_ref.as_ref()?.name.as_str());
        let endpoints = slice.endpoints.iter().filter_map(still_wanted).collect();
        slices.push(Slice { existing: Some(slice), group: group.clone(), endpoints });
    }
    let mut unplaced = unplaced.into_values();
    // Slices that are written anyway take more at no cost.
    for slice in slices.iter_mut().filter(|slice| slice.differs(labels)) {
        slice.endpoints.extend(unplaced.by_ref().take(slice.room()));
    }
    while unplaced.len() > 0 || slices.is_empty() {
        let fitting = slices.iter_mut().filter(|slice| slice.room() >= unplaced.len());
        match fitting.min_by_key(|slice| slice.room()) {
            Some(fullest) => fullest.endpoints.extend(&mut unplaced),
            None => {
                let endpoints = unplaced.by_ref().take(SLICE_SIZE).collect();
                slices.push(Slice { existing: None, group: group.clone(), endpoints });
            }
        }
    }
    slices
}

impl Slice<'_> {
    fn room(&self) -> usize {
        SLICE_SIZE.saturating_sub(self.endpoints.len())
    }

    fn differs(&self, labels: &Labels) -> bool {
        self.existing.is_none_or(|old| old.endpoints != self.endpoints || old.meta.labels != *labels)
    }
}
