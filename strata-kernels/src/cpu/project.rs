pub(crate) unsafe fn run(_: &crate::ops::Project) {
    unimplemented!()
}
