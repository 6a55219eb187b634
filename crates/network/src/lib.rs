//! Pod links, routes and Services, over netlink.
