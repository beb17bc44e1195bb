//! Tests the mapping between policy rights and Landlock's features, without calling the kernel.

use super::*;

#[test]
fn a_missing_feature_lowers_the_abi_only_if_plans_rely_on_it() {
    assert_eq!(usable_abi(6, &[]), 6);
    // This is RHEL 9.7.
    assert_eq!(usable_abi(6, &[Feature::SignalScope]), 6);
    assert_eq!(usable_abi(6, &[Feature::DeviceIoctl]), 4);
    assert_eq!(usable_abi(6, &[Feature::DeviceIoctl, Feature::Truncate]), 2);
}

#[test]
fn an_access_is_used_only_if_the_kernel_has_its_feature() {
    assert_eq!(access_for(Rights::W, &[]), AccessFs::WriteFile);
    assert_eq!(
        access_for(Rights::W, &[Feature::Truncate]),
        AccessFs::WriteFile | AccessFs::Truncate
    );
    assert_eq!(access_for(Rights::APPEND, &[Feature::Truncate]), AccessFs::WriteFile);
}

#[test]
fn each_right_maps_to_one_access_that_maps_back_to_it() {
    let features = [Feature::Refer, Feature::Truncate, Feature::DeviceIoctl];
    for right in Rights::all() {
        let access = access_for(right, &features);
        assert_eq!(access.len(), 1, "{right}");
        assert!(rights_of(access.bits().try_into().unwrap()).contains(right), "{right}");
    }
}

#[test]
fn any_right_allows_connecting_to_a_socket_and_a_denial_suggests_reading() {
    let features = [Feature::PathSockets];
    assert!(access_for(Rights::LIST, &features).contains(AccessFs::ResolveUnix));
    assert!(access_for(Rights::empty(), &features).is_empty());
    assert_eq!(rights_of(AccessFs::ResolveUnix as u32), Rights::READ);
}
