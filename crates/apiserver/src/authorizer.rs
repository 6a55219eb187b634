//! Decides requests by RBAC. A change to a role or binding holds from the moment it is acknowledged.

use std::sync::Arc;

use http::HeaderMap;
use keelson_auth::{Access, Impersonation, MASTERS_GROUP, Rbac, UserInfo};
use keelson_primitives::Status;
use parking_lot::{RwLock, RwLockReadGuard};

use crate::registry::{Registry, qualified};

type Record = fn(&mut Rbac, &str, &str, Option<&[u8]>);

pub struct Authorizer(Arc<RwLock<Rbac>>);

impl Authorizer {
    pub fn new(registry: &Registry) -> Self {
        let rbac = Arc::new(RwLock::new(Rbac::default()));
        let sources: [(&str, Record); 4] = [
            ("roles.rbac.authorization.k8s.io", Rbac::set_role),
            ("clusterroles.rbac.authorization.k8s.io", Rbac::set_role),
            ("rolebindings.rbac.authorization.k8s.io", Rbac::set_binding),
            ("clusterrolebindings.rbac.authorization.k8s.io", Rbac::set_binding),
        ];
        for (resource, record) in sources {
            let rbac = rbac.clone();
            registry.builtin(resource).collection.observe(move |old, new| {
                if let Some(object) = new.or(old) {
                    record(&mut rbac.write(), object.namespace(), object.name(), new.map(|new| &new.json()[..]));
                }
            });
        }
        Self(rbac)
    }

    pub fn check(&self, user: &UserInfo, access: &Access<'_>) -> Result<(), Status> {
        if user.is_in(MASTERS_GROUP) || self.0.read().allows(user, access) {
            return Ok(());
        }
        Err(Status::forbidden(&qualified(access.resource, access.group), access.name, access.refusal(user)))
    }

    /// Whether `user` may, and the reason that an access review gives.
    pub fn explain(&self, user: &UserInfo, access: &Access<'_>) -> (bool, String) {
        if user.is_in(MASTERS_GROUP) {
            return (true, String::new());
        }
        let rbac = self.rbac();
        if let Some(held) = rbac.permit(user, access) {
            return (true, format!("RBAC: allowed by {held}"));
        }
        let faults: Vec<_> = rbac.held(user, access.namespace).filter_map(|held| held.fault()).collect();
        (false, if faults.is_empty() { String::new() } else { format!("RBAC: {}", faults.join(", ")) })
    }

    /// The roles and bindings. Commits to them wait while this is held.
    pub fn rbac(&self) -> RwLockReadGuard<'_, Rbac> {
        self.0.read()
    }

    /// The user that a request acts as: `user`, or whoever the headers name if `user` may impersonate them.
    pub fn acting_user(&self, user: UserInfo, headers: &HeaderMap) -> Result<UserInfo, Status> {
        let wanted = Impersonation::from_headers(headers).map_err(|error| Status::bad_request(error.to_string()))?;
        let Some(wanted) = wanted else { return Ok(user) };
        wanted.needs().iter().try_for_each(|access| self.check(&user, access))?;
        Ok(wanted.into_user())
    }
}
