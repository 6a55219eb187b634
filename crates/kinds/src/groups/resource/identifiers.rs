//! The formats of the names of drivers, pools, attributes and shares.

use keelson_primitives::names;

use crate::Field;
use crate::validation::expression::is_identifier;

const DRIVER_MAX_BYTES: usize = 63;
const IDENTIFIER_MAX_BYTES: usize = 32;

pub fn validate_driver(driver: Field) {
    driver.require("");
    validate_domain(driver, driver.str());
}

pub fn validate_pool(pool: Field) {
    let pool = pool.require("").max_bytes(names::SUBDOMAIN_MAX);
    pool.str().split('/').for_each(|part| _ = pool.text_format(part, names::dns_subdomain));
}

/// Checks the name of an attribute or a capacity: an identifier, with a domain unless that is the driver's.
pub fn validate_attribute_name(place: Field, name: &str) {
    let identifier = match name.split_once('/') {
        // Upstream lets a name with a second slash through unchecked.
        Some((_, rest)) if rest.contains('/') => return,
        Some((domain, identifier)) => {
            if domain.is_empty() {
                place.missing("the domain must not be empty")
            } else {
                validate_domain(place, domain)
            }
            identifier
        }
        None => name,
    };
    if identifier.is_empty() {
        return place.missing("the name must not be empty");
    }
    place.when(identifier.len() > IDENTIFIER_MAX_BYTES).too_long(IDENTIFIER_MAX_BYTES);
    let rule = "a valid C identifier must start with alphabetic character or '_', followed by a string of alphanumeric \
        characters or '_'";
    place.when(!is_identifier(identifier)).invalid_value(identifier, rule);
}

/// Checks the name of an attribute where no driver gives it a domain.
pub fn validate_full_attribute_name(name: Field) {
    validate_attribute_name(name, name.str());
    name.unless_empty()
        .must(name.str().contains('/'), "a fully qualified name must be a domain and a name separated by a slash");
}

/// Checks the driver, pool, device and share that identify an allocation.
pub fn validate_device_id(holder: Field) {
    validate_driver(holder.field("driver"));
    validate_pool(holder.field("pool"));
    holder.field("device").dns_label();
    let share = holder.optional("shareID");
    let is_uuid = share.str().split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && share.str().bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f' | b'-'));
    share.must(is_uuid, "uid must be in RFC 4122 normalized form, with lowercase hexadecimal characters");
}

fn validate_domain(place: Field, domain: &str) {
    place.when(domain.len() > DRIVER_MAX_BYTES).too_long(DRIVER_MAX_BYTES);
    place.text_format(domain, |domain| names::dns_subdomain(&domain.to_lowercase()));
}
